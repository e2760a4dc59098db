"""`litflock partition`."""

from dataclasses import dataclass
from pathlib import Path

from litflock.common.figures import save_figure
from litflock.common.formats import write_csv
from litflock.config.fields import Config, flag, part
from litflock.config.secrets import without_secrets
from litflock.outputs.folder import claimed, finished
from litflock.outputs.terminal import quoted
from litflock.runs.parts import MAX_SEED, DataConfig, SplitConfig

NODES = 16


@dataclass(frozen=True, kw_only=True)
class PartitionConfig(Config):
    """Split a data set among nodes, draw the split and save it."""

    data: DataConfig = part(DataConfig, "Data")
    split: SplitConfig = part(SplitConfig, "Nodes and their shards")
    seed: int = flag(0, "As for `litflock train`, which gives the same split.", low=0, high=MAX_SEED)
    out: str = flag("runs/partition", "The folder for the split and its picture.")
    overwrite: bool = flag(False, "Replace the split under --out.")


def partition(config: PartitionConfig) -> None:
    with claimed(config.out, finished("partition.json", unless=config.overwrite)) as out:
        _split_and_save(config, out)


def _split_and_save(config: PartitionConfig, out: Path) -> None:
    from litflock.catalog import build_data
    from litflock.datamodules.partitioners import save_partition, skew
    from litflock.runs import data as splitting
    from litflock.runs.figures import partition_figure

    source = config.data
    whole = build_data(source.dataset, source.data_dir, None, val_split=source.val_split, seed=config.seed)
    nodes = config.split.nodes or splitting.saved_node_count(config.split.partition) or NODES
    data, split = splitting.partitioned(whole, config.split.replace(nodes=nodes), config.seed)
    splitting.load(whole)
    counts = data.class_counts()
    classes = splitting.class_names(data, counts.shape[1])
    save_figure(partition_figure(counts.tolist(), classes), out / "partition.png")
    rows = [
        {"node": node, "class": name, "samples": count}
        for node, row in enumerate(counts.tolist())
        for name, count in zip(classes, row, strict=True)
    ]
    write_csv(out / "class_counts.csv", rows)
    recorded = {"dataset": source.dataset, "val_split": source.val_split, **split.settings(), "seed": config.seed}
    save_partition(out / "partition.json", data.shards, data.labels, without_secrets(recorded))
    print(_description(counts.sum(axis=1).tolist(), *skew(counts)))
    print(
        f"The picture is {out / 'partition.png'}. Train on this split with --partition {quoted(out / 'partition.json')}"
    )


def _description(sizes: list[int], largest_share: float, variation: float, classes: float) -> str:
    size = f"{min(sizes):,}" if min(sizes) == max(sizes) else f"{min(sizes):,} to {max(sizes):,}"
    return (
        f"{len(sizes):,} nodes with {size} samples each. On average:\n"
        f"  share of a node's largest class        {largest_share:.3f}\n"
        f"  total variation from the overall mix   {variation:.3f}\n"
        f"  classes with at least 1% of a node     {classes:.1f}"
    )
