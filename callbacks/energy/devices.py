"""GPUs, through Zeus. Zeus is imported only when one of these functions is called."""

import contextlib
import math
import os
import socket
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from litflock.callbacks.energy.counters import BackgroundCounter, IntegratedPower
from litflock.callbacks.energy.errors import DeviceError, as_device_error
from litflock.callbacks.energy.zeusd import DaemonCard
from litflock.common.errors import UsageError

if TYPE_CHECKING:
    import torch

ZEUSD_ADVICE = "Start the zeusd daemon as root and set ZEUSD_SOCK_PATH to its socket, or run with SYS_ADMIN."
POWER_SAMPLING_PERIOD = 0.1


class Gpu:
    """One GPU. `index` is its place among the visible GPUs, and `uuid` its name for every process and host."""

    def __init__(self, device: Any, index: int, uuid: str) -> None:
        self._device, self.index, self.uuid = device, index, uuid
        self.model: str = device.get_name()
        self._sampled: BackgroundCounter | None = None

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.model})"

    def is_cuda_device(self, index: int) -> bool:
        """Whether torch means this card by `cuda:index`."""
        raise NotImplementedError

    def limit_range(self) -> tuple[int, int]:
        """The lowest and the highest limit, in whole watts. AMD's cards may give 0 as the lowest."""
        with as_device_error(f"read the power limits of {self}"):
            low, high = self._device.get_power_management_limit_constraints()
        if high < 1000:
            raise DeviceError(f"{self} has no power limit that can be set.")
        return math.ceil(low / 1000), high // 1000

    def milliwatts(self) -> int:
        """The limit in force."""
        with as_device_error(f"read the power limit of {self}"):
            return self._device.get_power_management_limit()

    def set_milliwatts(self, limit: int) -> None:
        """Set the limit, and read it back."""
        if (before := self.milliwatts()) == limit:
            return
        with as_device_error(f"set the power limit of {self}", ZEUSD_ADVICE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*SYS_ADMIN")  # a refusal gets our own message
            self._write_limit(limit)
            if abs((found := self.milliwatts()) - limit) >= 1000:  # a driver may round to whole watts
                self._write_limit(before)  # on whichever card took it
                raise DeviceError(f"{self} is at {found / 1000:g} W after its limit was set to {limit / 1000:g} W.")

    def joules(self) -> float:
        """Energy since some fixed moment."""
        with as_device_error(f"read the energy of {self}"):
            if self._device.supports_get_total_energy_consumption():
                return self._device.get_total_energy_consumption() / 1000
        # NVIDIA's GPUs before Volta, and some of AMD's, have no counter.
        self._sampled = self._sampled or BackgroundCounter(IntegratedPower(self._watts), POWER_SAMPLING_PERIOD)
        return self._sampled()

    def close(self) -> None:
        if self._sampled is not None:
            self._sampled.close()
            self._sampled = None

    def _write_limit(self, milliwatts: int) -> None:
        self._device.set_power_management_limit(milliwatts, block=True)

    def _watts(self) -> float:
        from zeus.device.gpu.common import ZeusGPUNotSupportedError

        with as_device_error(f"read the power of {self}"):
            try:
                return self._device.get_instant_power_usage() / 1000
            except ZeusGPUNotSupportedError:
                return self._device.get_average_power_usage() / 1000


class _NvidiaGpu(Gpu):
    """Read through NVML alone, so that only a change of the limit depends on the daemon."""

    def __init__(self, number: int, index: int, uuid: str) -> None:
        from zeus.device.gpu.nvidia import NVIDIAGPU

        super().__init__(NVIDIAGPU(number), index, uuid)
        self._daemon: DaemonCard | None = None

    def is_cuda_device(self, index: int) -> bool:
        return self.uuid == _cuda_uuid(index)

    def _write_limit(self, milliwatts: int) -> None:
        import pynvml
        from zeus.utils.zeusd import ZeusdConfig

        if ZeusdConfig.from_env() is None:
            super()._write_limit(milliwatts)
            return
        if self._daemon is None:
            self._daemon = DaemonCard(self._device, _of_each_card(pynvml.nvmlDeviceGetName), str(self))
        self._daemon.set_milliwatts(milliwatts)


class _AmdGpu(Gpu):
    def __init__(self, device: Any, index: int) -> None:
        super().__init__(device, index, f"{socket.gethostname()}-{device.gpu_index}")

    def is_cuda_device(self, index: int) -> bool:
        """By PCI address, since torch's numbers also obey ROCR_VISIBLE_DEVICES, and Zeus's do not."""
        import amdsmi
        import torch

        card: Any = torch.cuda.get_device_properties(index)
        address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}."
        return amdsmi.amdsmi_get_gpu_device_bdf(self._device.handle).lower().startswith(address)


def visible_gpus() -> list[Gpu]:
    """The GPUs that this process may use, in CUDA's order."""
    with as_device_error("find a GPU whose energy Zeus can read"):
        if (cards := _nvidia_cards()) is None:
            return _amd_gpus()
        return [_NvidiaGpu(cards[uuid], index, uuid) for index, uuid in enumerate(_visible_uuids(list(cards)))]


def all_gpus() -> list[Gpu]:
    """Every GPU of this machine that this user may open, whatever CUDA_VISIBLE_DEVICES says."""
    with as_device_error("find a GPU that Zeus can control"):
        if (cards := _nvidia_cards()) is None:
            with _all_devices_visible():
                return _amd_gpus()
        return [_NvidiaGpu(number, number, uuid) for uuid, number in cards.items()]


def gpus_of_rank(gpus: list[Gpu], device: "torch.device", indices: Sequence[int] | None) -> list[Gpu]:
    """Those of the visible `gpus` that a rank on `device` measures. Any other may be another program's."""
    if not gpus:
        raise DeviceError("Cannot find a GPU whose energy Zeus can read.")
    if indices is not None:
        if wrong := [index for index in indices if not 0 <= index < len(gpus)]:
            raise UsageError(f"gpu_indices has {wrong[0]}, but the visible GPUs are numbered 0 to {len(gpus) - 1}.")
        return [gpus[index] for index in dict.fromkeys(indices)]
    if device.type != "cuda":
        raise DeviceError("This run uses no GPU. To measure one all the same, give gpu_indices.")
    with as_device_error(f"tell which GPU {device} is"):
        matches = [gpu for gpu in gpus if gpu.is_cuda_device(device.index or 0)]
    if len(matches) != 1:
        raise DeviceError(f"{device} is no whole GPU, and energy cannot be read for a MIG slice or a partition.")
    return matches


def _amd_gpus() -> list[Gpu]:
    from zeus.device import get_gpus

    return [_AmdGpu(device, index) for index, device in enumerate(get_gpus().gpus)]


def _nvidia_cards() -> dict[str, int] | None:
    """NVML's number for each UUID, or None without NVML. Zeus's own list fails as a whole if one card is closed."""
    import pynvml
    from zeus.device.gpu import nvml_is_available

    if not nvml_is_available():
        return None
    return {uuid: number for number, uuid in enumerate(_of_each_card(pynvml.nvmlDeviceGetUUID)) if uuid}


def _of_each_card(query: Any) -> list[str | None]:
    """None for a card that NVML counts but will not open, such as another job's or one that has fallen off the bus."""
    import pynvml

    answers: list[str | None] = []
    for number in range(pynvml.nvmlDeviceGetCount()):
        try:
            answers.append(query(pynvml.nvmlDeviceGetHandleByIndex(number)))
        except pynvml.NVMLError:
            answers.append(None)
    return answers


def _cuda_uuid(index: int) -> str:
    import torch

    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def _visible_uuids(uuids: list[str]) -> list[str]:
    """Those that CUDA shows. It may order them differently from NVML, and takes the start of a UUID for a number."""
    import torch

    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if "MIG-" in (setting or ""):
        raise DeviceError("Energy cannot be read for a MIG slice, which CUDA_VISIBLE_DEVICES names. Use a whole GPU.")
    if torch.cuda.is_available():
        names = [_cuda_uuid(index) for index in range(torch.cuda.device_count())]
    else:
        names = uuids if setting is None else [name.strip() for name in setting.split(",")]
    visible = []
    for name in names:
        found = [
            uuid for i, uuid in enumerate(uuids) if name == str(i) or (name[:4] == "GPU-" and uuid.startswith(name))
        ]
        if len(found) != 1:
            break  # as CUDA does at the first entry that names no device
        visible += found
    if not visible:
        raise DeviceError(
            f"NVML can open no whole GPU that is visible (CUDA_VISIBLE_DEVICES is {setting!r}). "
            "MIG slices cannot be read."
        )
    return visible


@contextlib.contextmanager
def _all_devices_visible() -> Iterator[None]:
    names = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
    before = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(before)
