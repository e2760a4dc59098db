"""A host that comes back: it is checked against the job, and resumes from what a neighbour hands over."""

import hashlib
import os
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from litflock.common.messages import decode, encode
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.training import TrainingRun
from litflock.strategies.gossip.errors import JobMismatchError
from litflock.strategies.gossip.graphs.living import nearest_living
from litflock.strategies.gossip.state import checkpoint
from litflock.strategies.gossip.transport.hosts import Hosts
from litflock.strategies.gossip.transport.living_peers import LivingPeers
from litflock.strategies.gossip.transport.membership import Members

# The joiner has its own, and they may hold objects that cannot be sent.
_NOT_HANDED_OVER = ("hyper_parameters", "hparams_name", "hparams_type", "datamodule_hyper_parameters")


def pass_on_first_rank(hosts: Hosts) -> None:
    """Loggers and checkpoints belong to whichever process Lightning takes for rank 0."""
    rank_zero_only.rank = 0 if hosts.is_first else max(1, hosts.rank)  # type: ignore[attr-defined]


class Rejoining:
    """All switch at the start of a batch. A joiner's state is taken at the end of the one before."""

    def __init__(self, run: TrainingRun, peers: LivingPeers) -> None:
        self._run, self._peers, self._hosts = run, peers, peers.hosts
        self._members: Members | None = None
        self._hosts.fits += 1

    def refuse_another_job(self) -> None:
        """Before a process is let in, so that the job never notices one that is refused."""
        own = _description(self._run)
        key = f"job/{self._hosts.fits}"
        job = self._hosts.first_to_say(key, own)
        # The hosts of one job may be seeded differently, but each as it was before.
        own["seed_everything"] = seed = os.getenv("PL_GLOBAL_SEED")
        is_known = self._hosts.is_admitted or job["processes"] == own["processes"]
        job["seed_everything"] = self._hosts.first_to_say(f"{key}/seed{self._peers.rank}", seed) if is_known else seed
        for name, value in own.items():
            if job.get(name) != value:
                raise JobMismatchError(
                    f"Rank {self._peers.rank} cannot join the job at this address, because it has "
                    f"{name}={value}, and the job has {job.get(name)}. Start it with the same script and settings."
                )

    def join_running_job(self) -> None:
        """Wait to be let in, and resume. Until then this process has sent nothing that a node would mix."""
        self._members, payload = self._hosts.join(lambda staying: self._donor(self._peers.rank, staying)[0])
        internals.resume_from(self._run.trainer, decode(payload))

    def end_batch(self, batch_index: int) -> None:
        run, hosts = self._run, self._hosts
        if not (hosts.is_admitted and _is_quiet_moment(run.trainer, batch_index)) or not (
            members := hosts.due_switch()
        ):
            return
        self._members = members
        for rank in hosts.newcomers(members):
            donor, node = self._donor(rank, hosts.staying(members))
            if donor == self._peers.rank and run.settings.on_failure == "continue":
                hosts.hand_over(members[rank], encode(self._checkpoint_for(rank, node)))

    def begin_batch(self) -> None:
        assert self._run.attendance is not None
        members, self._members = self._members, None
        if members is not None:
            self._hosts.switch_to(members)
            self._run.attendance.follow(self._peers.living, self._run.updater, always=True)

    def _donor(self, rank: int, staying: list[int]) -> tuple[int, int]:
        """The rank and the node that are nearest to this rank's nodes."""
        assert self._run.attendance is not None
        nearest = nearest_living(self._run.attendance.graph, self._peers.nodes_of(staying))
        node = nearest[self._peers.nodes_of([rank])[0]]
        return int(self._peers.ranks[node]), node

    def _checkpoint_for(self, rank: int, node: int) -> dict[str, Any]:
        run = self._run
        with self._hosts.alone():
            saved = internals.dump_checkpoint(run.trainer)
        # What was just averaged was this process's nodes alone.
        run.nodes.invalidate_average()
        run.nodes.refuse_edits()
        section = checkpoint.handed_over(run.nodes, node, self._peers.nodes_of([rank]), run.outcome.bytes_sent)
        return {key: part for key, part in run.with_header(saved, section).items() if key not in _NOT_HANDED_OVER}


def _is_quiet_moment(trainer: Trainer, batch_index: int) -> bool:
    """Whether a step is complete, and no validation or epoch's end follows, which a joiner would go through alone."""
    every: Any = trainer.val_check_batch if trainer.enable_validation else None
    validates = isinstance(every, int) and every > trainer.accumulate_grad_batches and (batch_index + 1) % every == 0
    ends_epoch = trainer.is_last_batch and trainer.num_training_batches > trainer.accumulate_grad_batches
    return not (
        internals.is_accumulating(trainer) or validates or ends_epoch or trainer.global_step == trainer.max_steps
    )


def _description(run: TrainingRun) -> dict[str, Any]:
    """What all hosts of a job have in common, as text."""
    trainer, module = run.trainer, run.trainer.lightning_module
    shapes = [
        (name, tuple(each.shape), str(each.dtype))
        for name, each in module.state_dict().items()
        if hasattr(each, "shape")
    ]
    settings = {name: value for name, value in vars(run.settings).items() if name not in ("timeout", "store", "fuse")}
    plain = (bool, int, float, tuple, type(None))
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    parts = {
        "processes": run.peers.size,
        "model": f"{type(module).__name__} with tensors {hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]}",
        **run.identity,
        **settings,
        "optimizer": [type(each).__name__ for each in trainer.optimizers],
        "optimizer_settings": [{k: v for k, v in sorted(each.items()) if isinstance(v, plain)} for each in groups],
        "batches_per_epoch": trainer.num_training_batches,
        "length": {"epochs": trainer.max_epochs, "steps": trainer.max_steps},
        "accumulation": trainer.accumulate_grad_batches,
    }
    return {name: str(value) for name, value in parts.items()}
