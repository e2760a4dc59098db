"""GPUs and CPU packages, through Zeus. Zeus is imported only when one of these functions is called."""

import contextlib
import math
import multiprocessing
import multiprocessing.util
import os
import socket
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from litflock.common.errors import UsageError

if TYPE_CHECKING:
    import torch

ZEUSD_ADVICE = "Start the zeusd daemon as root and set ZEUSD_SOCK_PATH to its socket, or run with SYS_ADMIN."


class DeviceError(RuntimeError):
    """A device cannot be measured or controlled. The message says why."""


@contextlib.contextmanager
def _explained(action: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (DeviceError, UsageError):
        raise
    except Exception as error:  # Zeus lets through errors of NVML, AMD SMI, httpx and the file system
        raise DeviceError(f"Cannot {action} ({str(error).rstrip('.')}). {advice}".strip()) from error


@contextlib.contextmanager
def _starting_pollers() -> Iterator[None]:
    """Zeus spawns its polling processes, and stops them with `atexit`.

    A spawned process runs the user's script again unless that has a main guard, so the script is hidden meanwhile.
    A rank that multiprocessing started waits for its children without running `atexit`, so it must end them first.
    """
    script, before = sys.modules["__main__"], set(multiprocessing.active_children())
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
        for poller in set(multiprocessing.active_children()) - before:
            multiprocessing.util.Finalize(None, poller.terminate, exitpriority=0)


class Gpu:
    """One GPU. `index` is its place among the visible GPUs, and `uuid` its name for every process and host."""

    def __init__(self, zeus_gpus: Any, index: int) -> None:
        self.index = index
        self._library = zeus_gpus  # which shuts NVML down once nothing refers to it
        self._device = zeus_gpus.gpus[index]
        self.model: str = self._device.get_name()
        self.uuid = _nvml_uuid(self._device.handle) or f"{socket.gethostname()}-{self._device.gpu_index}"
        self._poller: Any = None
        self._polling_since = 0.0

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.model})"

    def limit_range(self) -> tuple[int, int]:
        """The lowest and the highest limit, in whole watts."""
        with _explained(f"read the power limits of {self}"):
            low, high = self._device.get_power_management_limit_constraints()
        return math.ceil(low / 1000), high // 1000

    def milliwatts(self) -> int:
        """The limit in force."""
        with _explained(f"read the power limit of {self}"):
            return self._device.get_power_management_limit()

    def set_milliwatts(self, limit: int) -> None:
        with _explained(f"set the power limit of {self}", ZEUSD_ADVICE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*SYS_ADMIN")  # a refusal gets our own message
            self._device.set_power_management_limit(limit, block=True)

    def joules(self) -> float:
        """Energy since some fixed moment."""
        with _explained(f"read the energy of {self}"):
            if self._device.supports_get_total_energy_consumption():
                return self._device.get_total_energy_consumption() / 1000
            # GPUs older than Volta have no counter, so Zeus samples their power in a process of its own.
            if self._poller is None:
                from zeus.monitor import PowerMonitor

                with _starting_pollers():
                    self._poller = PowerMonitor([self.index], update_period=0.1, power_domains=["device_instant"])
                self._polling_since = time.time()
            return (self._poller.get_energy(self._polling_since, time.time()) or {}).get(self.index, 0.0)

    def close(self) -> None:
        if self._poller is not None:
            self._poller.stop()
            self._poller = None


def visible_gpus() -> list[Gpu]:
    """The GPUs that this process may use, in CUDA's order."""
    with _explained("find a GPU whose energy Zeus can read"):
        from zeus.device import get_gpus

        with _visible_devices(_visible_as_indices()):
            gpus = get_gpus()
        return [Gpu(gpus, index) for index in range(len(gpus))]


def all_gpus() -> list[Gpu]:
    """Every GPU of this machine, whatever CUDA_VISIBLE_DEVICES says."""
    with _explained("find a GPU that Zeus can control"), _visible_devices(None):
        from zeus.device.gpu import NVIDIAGPUs, get_gpus, nvml_is_available

        gpus = NVIDIAGPUs() if nvml_is_available() else get_gpus()
        return [Gpu(gpus, index) for index in range(len(gpus))]


def gpus_of_rank(gpus: list[Gpu], device: "torch.device", local_rank: int, indices: Sequence[int] | None) -> list[Gpu]:
    """Those of the visible `gpus` that a rank on `device` measures."""
    import torch

    if not gpus:
        raise DeviceError("Cannot find a GPU whose energy Zeus can read.")
    if indices is not None:
        if wrong := [index for index in indices if not 0 <= index < len(gpus)]:
            raise UsageError(f"gpu_indices has {wrong[0]}, but the visible GPUs are numbered 0 to {len(gpus) - 1}.")
        return [gpus[index] for index in dict.fromkeys(indices)]
    if device.type == "cuda":
        index = device.index or 0
        if torch.version.hip or gpus[0].uuid.startswith(socket.gethostname()):
            return [gpus[index]]
        if matches := [gpu for gpu in gpus if gpu.uuid == _cuda_uuid(index)]:
            return matches
        raise DeviceError(f"Cannot find {device} in NVML. Energy cannot be read for a MIG slice; use a whole GPU.")
    if torch.cuda.is_available():
        raise DeviceError("This run uses no GPU. To measure one all the same, give gpu_indices.")
    # torch cannot tell which GPU does the work, so they are dealt out as Lightning would deal them.
    return [gpus[local_rank % len(gpus)]]


def cpu_counters() -> dict[str, Callable[[], float]]:
    """Joule counters of this host's CPU packages and their DRAM, named "cpu:..." and "dram:...". Empty without RAPL."""
    counters: dict[str, Callable[[], float]] = {}
    try:
        with _explained("read RAPL"), _starting_pollers():
            from zeus.device import get_cpus

            for index, cpu in enumerate(get_cpus().cpus):
                cpu.get_total_energy_consumption()
                for kind in ("cpu", "dram") if cpu.supports_get_dram_energy_consumption() else ("cpu",):
                    counters[f"{kind}:{socket.gethostname()}:{index}"] = _rapl_counter(cpu, kind)
    except DeviceError:
        return {}
    return counters


def _rapl_counter(cpu: Any, kind: str) -> Callable[[], float]:
    def joules() -> float:
        with _explained(f"read the {kind.upper()} energy from RAPL"):
            return getattr(cpu.get_total_energy_consumption(), f"{kind}_mj") / 1000

    return joules


def _nvml_uuid(handle: Any) -> str | None:
    import pynvml

    try:
        return pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError:
        return None


def _cuda_uuid(index: int) -> str:
    import torch

    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def _visible_as_indices() -> str | None:
    """CUDA_VISIBLE_DEVICES as the NVML indices that Zeus expects. CUDA also takes UUIDs, and may count differently."""
    import pynvml
    import torch
    from zeus.device.gpu import nvml_is_available

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not nvml_is_available():
        return visible
    if "MIG-" in (visible or ""):
        raise DeviceError("Energy cannot be read for a MIG slice, which CUDA_VISIBLE_DEVICES names. Use a whole GPU.")
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    uuids = [_nvml_uuid(handle) or "" for handle in handles]
    if torch.cuda.is_available() and all(uuids):
        names = [_cuda_uuid(index) for index in range(torch.cuda.device_count())]
    elif visible is None:
        return None
    else:
        names = [name.strip() for name in visible.split(",")]
    indices = []
    for name in names:
        found = [i for i, uuid in enumerate(uuids) if name == str(i) or (name[:4] == "GPU-" and uuid.startswith(name))]
        if len(found) != 1:
            break  # as CUDA does at the first entry that names no device
        indices.append(str(found[0]))
    if not indices:
        raise DeviceError(f"No whole GPU is visible (CUDA_VISIBLE_DEVICES is {visible!r}); MIG slices cannot be read.")
    return ",".join(indices)


@contextlib.contextmanager
def _visible_devices(value: str | None) -> Iterator[None]:
    def assign(setting: str | None) -> None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if setting is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = setting

    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    assign(value)
    try:
        yield
    finally:
        assign(before)
