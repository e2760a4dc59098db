"""The user's loaders, dealt out to the nodes. What a node reads does not depend on which process holds it."""

from litflock.strategies.gossip.adapter.loaders.base import Readers, sample_counts
from litflock.strategies.gossip.adapter.loaders.choice import training_loader
from litflock.strategies.gossip.adapter.loaders.evaluation import evaluation_loader, is_per_process, is_per_site

__all__ = ["Readers", "evaluation_loader", "is_per_process", "is_per_site", "sample_counts", "training_loader"]
