"""Before a run: a site is compared with the others, and takes the newest state that any of them holds."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter import handover
from litflock.strategies.gossip.adapter.loaders import Readers
from litflock.strategies.gossip.adapter.loaders.own import own_sizes
from litflock.strategies.gossip.adapter.sites.records import SITE, parcel_from, progress_of
from litflock.strategies.gossip.errors import CheckpointMismatchError
from litflock.strategies.gossip.net.living.notices import Members
from litflock.strategies.gossip.net.living.sites import SiteEnd

#: The largest message holds the model, its optimizer's state and what a rule remembers.
_MODELS_IN_A_MESSAGE = 16


def prepare(trainer: Trainer, channel: SiteEnd) -> None:
    module = trainer.lightning_module
    channel.standing.line.end_waits_if(lambda: trainer.received_sigterm)
    size = sum(each.numel() * max(4, each.element_size()) for each in (*module.parameters(), *module.buffers()))
    channel.allow(max(_MODELS_IN_A_MESSAGE, 2 * channel.size) * size)


def join_run(readers: Readers, channel: SiteEnd, loaded: Mapping[str, Any] | None) -> Members:
    """Wait to be let in, and resume from what a peer sends. Returns the members to switch to at the first batch."""
    members, parcel = channel.join({"listens": channel.listens, "samples": own_sizes(readers)})
    if loaded and (own := loaded.get("global_step", 0)) > parcel["global_step"]:
        raise CheckpointMismatchError(
            f"{channel.title} has a checkpoint of step {own}, but the others are training at step "
            f"{parcel['global_step']}. To go on from it, start all sites again together. To join them as they are, "
            "move it away."
        )
    channel.take_seats()
    handover.take_over(readers.trainer, parcel)
    return members


def resume_from_newest(trainer: Trainer, channel: SiteEnd, loaded: Mapping[str, Any] | None, missing: Any) -> bool:
    """Every founder calls it, with what it has loaded. Returns whether all have a checkpoint of the same moment."""
    stamp = loaded and loaded.get(SITE, {}).get("stamp")
    own = {"rank": channel.rank, "progress": loaded and progress_of(loaded), "stamp": stamp}
    # A site that has dropped out in the middle of a step cannot go on from what it has in memory.
    own |= {
        "expects_one": missing is not None,
        "step": -1 if channel.has_dropped_out and trainer.global_step else trainer.global_step,
    }
    reports = channel.all_gather("checkpoint", own)
    if not (holders := [each for each in reports if each["progress"]]):
        if any(each["expects_one"] for each in reports):
            place = f"at {missing}" if missing else "where another site has looked for one"
            raise UsageError(f"There is no checkpoint {place}, and no other site that is here has one. Check the path.")
        if (steps := {each["step"] for each in reports}) != {max(0, *steps)}:
            raise UsageError("No site that is here has a checkpoint of the run that some were in. Start all again.")
        return False
    newest = max(holders, key=lambda each: each["progress"])
    holder = newest["rank"]
    behind = [each["rank"] for each in reports if each["rank"] != holder and not _is_same(each, newest)]
    if behind:
        parcel = parcel_from(trainer, loaded, holder) if loaded and channel.rank == holder else None
        arrived = channel.deliver("checkpoint", dict.fromkeys(behind, parcel) if parcel else {})
        if holder not in channel.present:
            return resume_from_newest(trainer, channel, loaded, missing)
        if channel.rank in behind:
            rank_zero_info(f"{channel.title} resumes at step {newest['progress'][0]}, from {channel.names[holder]}.")
            handover.take_over(trainer, arrived[holder])
    return not behind and len(reports) == channel.size


def _is_same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return one["stamp"] is not None and (one["stamp"], one["progress"]) == (other["stamp"], other["progress"])
