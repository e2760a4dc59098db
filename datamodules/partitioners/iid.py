"""The partition without skew."""

from typing import Any

import numpy as np

from litflock.datamodules.partitioners.inputs import Indices, check_nodes, generator


def iid_partition(labels: Any, nodes: int, seed: int = 0) -> list[Indices]:
    """Shuffle, and cut into shards whose sizes differ by one at most.

    >>> [len(shard) for shard in iid_partition(range(10), nodes=3)]
    [4, 3, 3]
    """
    check_nodes(nodes, len(labels))
    return np.array_split(generator(seed).permutation(len(labels)), nodes)
