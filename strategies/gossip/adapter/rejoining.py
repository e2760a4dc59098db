"""A host that comes back: it is checked against the job, and resumes from what a neighbour hands over."""

import os
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from litflock.common.checkpoints import on_cpu
from litflock.common.messages import decode
from litflock.strategies.gossip.adapter import handover, internals
from litflock.strategies.gossip.adapter.agreement import describe_model, describe_training, first_difference
from litflock.strategies.gossip.adapter.sections import with_records
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.errors import JobMismatchError
from litflock.strategies.gossip.graphs.living import nearest_living
from litflock.strategies.gossip.net.living.end import LivingEnd
from litflock.strategies.gossip.net.living.hosts import Hosts
from litflock.strategies.gossip.net.living.membership import Members
from litflock.strategies.gossip.site.records.section import SECTION


def pass_on_first_rank(hosts: Hosts) -> None:
    """Loggers and checkpoints belong to whichever process Lightning takes for rank 0."""
    rank_zero_only.rank = 0 if hosts.is_first else max(1, hosts.rank)  # type: ignore[attr-defined]


class Rejoining:
    """All switch at the start of a batch. A joiner's state is taken at the end of the one before."""

    def __init__(self, fit: Fit, channel: LivingEnd) -> None:
        self._fit = fit
        self._run = fit.run
        self._channel = channel
        self._hosts = channel.hosts
        self._members: Members | None = None
        self._hosts.fits += 1

    def refuse_another_job(self) -> None:
        """Before a process is let in, so that the job never notices one that is refused."""
        own: dict[str, Any] = {
            **describe_model(self._run.trainer),
            **describe_training(self._fit),
            "seed": str(self._run.options.process.seed),
        }
        key = f"job/{self._hosts.fits}"
        job = self._hosts.first_to_say(key, own)
        # The hosts of one job may be seeded differently, but each as it was before.
        own["seed_everything"] = seed = os.getenv("PL_GLOBAL_SEED")
        is_known = self._hosts.is_admitted or job["processes"] == own["processes"]
        job["seed_everything"] = self._hosts.first_to_say(f"{key}/seed{self._channel.rank}", seed) if is_known else seed
        if name := first_difference(own, job):
            raise JobMismatchError(
                f"Rank {self._channel.rank} cannot join the job at this address, because it differs in {name}: it has "
                f"{own.get(name)}, and the job has {job.get(name)}. Start it with the same script and settings."
            )

    def join_running_job(self) -> None:
        """Wait to be let in, and resume. Until then this process has sent nothing that a node would mix."""
        self._members, payload = self._hosts.join(lambda staying: self._donor(self._channel.rank, staying)[0])
        handover.take_over(self._run.trainer, decode(payload))

    def end_batch(self, batch_index: int) -> None:
        run, hosts = self._run, self._hosts
        if not (hosts.is_admitted and _is_quiet_moment(run.trainer, batch_index)) or not (
            members := hosts.due_switch()
        ):
            return
        self._members = members
        for rank in hosts.newcomers(members):
            donor, node = self._donor(rank, hosts.staying(members))
            if donor == self._channel.rank and run.options.presence.on_failure == "continue":
                self._channel.hand_over(members[rank], self._checkpoint_for(rank, node))

    def begin_batch(self) -> None:
        members, self._members = self._members, None
        if members is not None:
            self._hosts.switch_to(members)

    def _donor(self, rank: int, staying: list[int]) -> tuple[int, int]:
        """The rank and the node that are nearest to this rank's nodes."""
        nearest = nearest_living(self._fit.rule.graph, self._channel.nodes_of(staying))
        node = nearest[self._channel.nodes_of([rank])[0]]
        return int(self._channel.ranks[node]), node

    def _checkpoint_for(self, rank: int, node: int) -> dict[str, Any]:
        run = self._run
        with self._hosts.alone():
            saved = internals.dump_checkpoint(run.trainer)
        # What was just averaged was this process's nodes alone.
        run.nodes.invalidate_average()
        run.nodes.refuse_edits()
        # Each of the joiner's nodes starts as this neighbour.
        state = on_cpu(run.nodes.copy_of(run.nodes.numbers.index(node), 0))
        saved = with_records(saved, self._fit, [{**state, "bytes_sent": sent} for sent in run.outcome.bytes_sent])
        saved[SECTION]["graph_changed"] = True
        return handover.parcel_for(self._channel.nodes_of([rank]), run.trainer, saved)


def _is_quiet_moment(trainer: Trainer, batch_index: int) -> bool:
    """Whether a step is complete, and no validation or epoch's end follows, which a joiner would go through alone."""
    every: Any = trainer.val_check_batch if trainer.enable_validation else None
    validates = isinstance(every, int) and every > trainer.accumulate_grad_batches and (batch_index + 1) % every == 0
    ends_epoch = trainer.is_last_batch and trainer.num_training_batches > trainer.accumulate_grad_batches
    return not (
        internals.is_accumulating(trainer) or validates or ends_epoch or trainer.global_step == trainer.max_steps
    )
