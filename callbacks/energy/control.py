"""The power limits of a job's GPUs, changed by all ranks together."""

import contextlib
import uuid
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from litflock.callbacks.energy.errors import DeviceError
from litflock.callbacks.energy.guard import ExitGuard
from litflock.callbacks.energy.lease import Lease
from litflock.callbacks.energy.ranks import JobGpus, first_problem, gather
from litflock.callbacks.energy.tuning import PowerLimits, candidate_limits


class LimitControl:
    """All ranks call `take` and `set_limits`, and a `DeviceError` on one rank is raised on all."""

    def __init__(self, trainer: Trainer, gpus: JobGpus) -> None:
        self._trainer, self.gpus = trainer, gpus
        job = gather(trainer, uuid.uuid4().hex)[0]
        # Lightning kills the other ranks when one fails, so whichever rank gets the chance restores all that it sees.
        self._leases = [Lease(gpu, job) for gpu in gpus.visible]
        self._own = [lease for lease in self._leases if lease.gpu in gpus.own]
        self.guard = ExitGuard(self.restore)
        self.counts: dict[str, int] = {}
        self.candidates: dict[str, list[int]] = {}
        self.ranges: dict[str, tuple[int, int]] = {}
        #: The lowest limit that the job found on each model's cards. Their owner may have set it for a reason.
        self.caps: dict[str, int] = {}

    def take(self, wanted: PowerLimits, step: int) -> None:
        """Record the limits in force, find each model's candidates, and prove that the limits may be changed."""
        with self._errors_on_all_ranks():
            for lease in self._own:
                lease.acquire()  # first, so that the limit of a killed job does not pass for the owner's
            own = [(gpu.model, *gpu.limit_range(), gpu.milliwatts() // 1000) for gpu in self.gpus.own]
        everyone = sorted(entry for entries in gather(self._trainer, own) for entry in entries)
        self.counts = dict(Counter(model for model, *_ in everyone))
        for model, low, high, found in everyone:
            known_low, known_high = self.ranges.get(model, (low, high))
            self.ranges[model] = max(low, known_low), min(high, known_high)
            self.caps[model] = min(found, high, self.caps.get(model, found))
        self.candidates = candidate_limits(self.ranges, wanted, step, self.caps)
        for model, limits in self.candidates.items():
            if max(limits) > self.caps[model]:
                rank_zero_info(f"power_limits allows {max(limits)} W on {model}, which was at {self.caps[model]} W.")
        with self._errors_on_all_ranks():
            for lease in self._own:
                self._check_permission(lease)

    def set_limits(self, limits: Mapping[str, int]) -> None:
        with self._errors_on_all_ranks():
            for lease in self._own:
                lease.set_limit(limits[lease.gpu.model])

    @property
    def holding(self) -> bool:
        """False once a signal, or another rank, has put the old limits back."""
        return all(lease.record_path.exists() for lease in self._own)

    def restore(self) -> None:
        for lease in self._leases:
            try:
                lease.restore()
            except DeviceError as error:
                if lease in self._own:
                    warnings.warn(f"{error} Then `litflock power restore` puts the old limit back.", stacklevel=2)

    def close(self) -> None:
        self.restore()
        self.guard.remove()
        self.gpus.close()

    def _check_permission(self, lease: Lease) -> None:
        # Zeus skips a change to the limit in force, so only a real change shows whether we have the permission.
        gpu = lease.gpu
        before = gpu.milliwatts() / 1000
        if others := [watts for watts in self.candidates[gpu.model] if watts != before]:
            lease.set_limit(max(others))
            lease.set_limit(before)

    @contextlib.contextmanager
    def _errors_on_all_ranks(self) -> Iterator[None]:
        problem = None
        try:
            yield
        except DeviceError as error:
            problem = str(error)
        if problem := first_problem(self._trainer, problem):
            raise DeviceError(problem)
