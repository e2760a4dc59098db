"""The user's loaders, dealt out to the nodes. What a node reads does not depend on which process holds it."""

from litflock.strategies.gossip.adapter.loaders.base import Readers, sample_counts
from litflock.strategies.gossip.adapter.loaders.by_process import is_own_set
from litflock.strategies.gossip.adapter.loaders.choice import training_loader
from litflock.strategies.gossip.adapter.loaders.evaluation import (
    evaluation_loader,
    has_own_sites,
    is_per_process,
    is_per_site,
)

__all__ = [
    "Readers",
    "evaluation_loader",
    "has_own_sites",
    "is_own_set",
    "is_per_process",
    "is_per_site",
    "sample_counts",
    "training_loader",
]
