"""Nodes that are one model travel with one copy of it. Their records then share tensors, which a file keeps once."""

from collections.abc import Collection, Mapping

from litflock.strategies.gossip.site.store import NodeState


def without_repeats(records: Mapping[int, NodeState], trained: Collection[str]) -> dict[int, NodeState]:
    """All but the first record name that one in place of their trained weights and optimizers."""
    first, *others = (node for node, record in records.items() if "tensors" in record)
    short = dict(records)
    for node in others:
        record = short[node] = {part: each for part, each in records[node].items() if part != "optimizers"}
        record["tensors"] = {name: each for name, each in record["tensors"].items() if name not in trained}
        record["same_as"] = first
    return short


def with_repeats(records: dict[int, NodeState]) -> dict[int, NodeState]:
    for record in records.values():
        if "same_as" in record:
            model = records[record.pop("same_as")]
            record["tensors"] = model["tensors"] | record["tensors"]
            record.update({part: model[part] for part in model.keys() & {"optimizers"}})
    return records
