"""The part of the strategy that adds the nodes to Lightning's checkpoints."""

import copy
import zipfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from typing_extensions import override

from litflock.common.checkpoints import AtomicCheckpointIO, is_remote, load_checkpoint
from litflock.strategies.gossip.adapter import personal_files
from litflock.strategies.gossip.adapter.collectives import ConnectedStrategy
from litflock.strategies.gossip.adapter.sections import extent_of, with_all_nodes
from litflock.strategies.gossip.adapter.sites.records import on_its_own, with_own_node
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.net.living.sites import SiteEnd
from litflock.strategies.gossip.site.outcome import Outcome
from litflock.strategies.gossip.site.records import section as saved
from litflock.strategies.gossip.site.records.collecting import IN_MEMORY_BYTES


class SavingStrategy(ConnectedStrategy):
    outcome: Outcome
    #: The latest `fit`.
    _fit: Fit | None

    @property
    @override
    def checkpoint_io(self) -> Any:
        self._checkpoint_io = self._checkpoint_io or AtomicCheckpointIO()
        return super().checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        run = fit.run if (fit := self._fit_to_save()) else None
        if run is not None and run.is_attached:
            run.nodes.refuse_edits()
            with on_its_own(run) if isinstance(run.channel, SiteEnd) else nullcontext():
                run.nodes.refresh_average()
        with run.saving_the_average() if run and run.is_attached else nullcontext():
            state = super().lightning_module_state_dict()
        return state if run is None else saved.copy_of_average(state, run.nodes)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._is_unfit_to_save():
            rank_zero_warn("No checkpoint is written, as the nodes were interrupted. The last one stays as it is.")
            return
        write = partial(self._write_with_nodes, checkpoint, filepath, storage_options)
        channel.write_files(write) if (channel := self._talking_channel) else write()

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        if not self._is_unfit_to_save():
            super().remove_checkpoint(filepath)
            if self._fit is not None:
                personal_files.remove(self._fit.run.nodes, filepath, self.checkpoint_io)

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        file = Path(checkpoint_path).expanduser()
        is_large = file.is_file() and file.stat().st_size > IN_MEMORY_BYTES and zipfile.is_zipfile(file)
        if not (is_large and isinstance(self.checkpoint_io, AtomicCheckpointIO) and weights_only is not False):
            return super().load_checkpoint(checkpoint_path, weights_only)
        # Mapped, so that a process reads only its own nodes. What the run keeps must outlast the file.
        checkpoint = load_checkpoint(file, mmap=True)
        section = checkpoint.get(saved.SECTION, {})
        for part, large in (checkpoint, (saved.SECTION, "state_dict")), (section, ("nodes", "tensors", "per_node")):
            part.update({key: copy.deepcopy(value) for key, value in part.items() if key not in large})
        return checkpoint

    def _write_with_nodes(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any) -> None:
        if (fit := self._fit_to_save()) is not None:
            with fit.run.attached():
                folder = None if is_remote(filepath) else Path(filepath).expanduser().parent
                if isinstance(channel := fit.run.channel, SiteEnd):
                    checkpoint = with_own_node(checkpoint, fit, channel)
                else:
                    personal_files.write(fit.run.nodes, extent_of(checkpoint), filepath, self.checkpoint_io)
                    checkpoint = with_all_nodes(checkpoint, fit, folder)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _fit_to_save(self) -> Fit | None:
        """None where the module has moved on since the last `fit`, which leaves a plain checkpoint."""
        fit = self._fit
        if fit is None or self._is_unfit_to_save():
            return None
        if self._run is not None and self._run.is_attached:
            return fit if fit.run is self._run else None
        return fit if self.outcome.belongs_to(self._module) or self._module.trainer.interrupted else None

    def _is_unfit_to_save(self) -> bool:
        if self._fit is None or not self._module.trainer.interrupted:
            return False
        return self.world_size > 1 or self._fit.round.is_mid_step
