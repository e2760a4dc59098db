"""All processes go on from one checkpoint, even where only some of them have the file."""

import zlib
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from litflock.common.errors import UsageError
from litflock.common.messages import encode
from litflock.strategies.gossip.adapter import handover
from litflock.strategies.gossip.errors import CheckpointMismatchError
from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.site.records.section import SECTION


def share_checkpoint(trainer: Trainer, channel: Channel, loaded: Mapping[str, Any] | None, missing: Any) -> None:
    """Every process must call it, with the checkpoint that it has loaded, or the path at which it found none."""
    own = {"rank": channel.rank, "mark": loaded and _mark_of(loaded), "expects_one": missing is not None}
    reports = channel.all_gather("checkpoint", own)
    marks = {each["rank"]: each["mark"] for each in reports if each["mark"]}
    lacking = [each["rank"] for each in reports if not each["mark"]]
    if not marks:
        if expecting := [each["rank"] for each in reports if each["expects_one"]]:
            place = f"at {missing}" if missing else f"where rank {expecting[0]} looked for one"
            raise UsageError(f"There is no checkpoint {place}, and no other process has one. Check the path.")
        return
    if len(set(marks.values())) > 1:
        found = ", ".join(f"rank {rank} has one of step {step}" for rank, (step, _) in marks.items())
        raise CheckpointMismatchError(
            f"The processes have different checkpoints: {found}. Keep the one to go on from, and move the others away."
        )
    if lacking:
        _hand_over(trainer, channel, loaded if channel.rank == min(marks) else None, min(marks), lacking)


def _hand_over(
    trainer: Trainer, channel: Channel, checkpoint: Mapping[str, Any] | None, holder: int, lacking: list[int]
) -> None:
    if parts := channel.broadcast("checkpoint", checkpoint and handover.left_behind(trainer, checkpoint), holder):
        raise UsageError(
            f"Rank {lacking[0]} cannot read the checkpoint that rank {holder} has. It is not sent there, because it "
            f"holds state that may not leave a site: {', '.join(parts[:5])}. If that is harmless, copy the file to "
            "every host, or put it where all can read it."
        )
    # One host at a time, so that the holder never has a second copy of all nodes.
    for rank in lacking:
        sent = {rank: handover.parcel_for(channel.nodes_of([rank]), trainer, checkpoint)} if checkpoint else {}
        arrived = channel.deliver("checkpoint", sent)
        if rank == channel.rank:
            if holder not in arrived:
                raise UsageError(f"Rank {holder} was lost while it sent the checkpoint. Start the job again.")
            handover.take_over(trainer, arrived[holder])


def _mark_of(checkpoint: Mapping[str, Any]) -> tuple[int, int]:
    """The step, and a checksum of one node's weights. Another strategy's weights come from rank 0 in any case."""
    records = checkpoint.get(SECTION, {}).get("nodes", [])
    weights: dict[str, Any] = next((record["tensors"] for record in records if "tensors" in record), {})
    return checkpoint.get("global_step", 0), zlib.crc32(encode(weights).numpy().data)
