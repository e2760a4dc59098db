"""Which way a training loader is dealt out."""

from typing import Any

from torch.utils.data import IterableDataset

from litflock.common.errors import UsageError
from litflock.strategies.gossip.adapter.loaders.base import NodeLoader, Readers, is_indexed, shards_of
from litflock.strategies.gossip.adapter.loaders.indexed import IndexedLoader
from litflock.strategies.gossip.adapter.loaders.own import own_loader
from litflock.strategies.gossip.adapter.loaders.streams import DealtStream, StreamPerNode
from litflock.strategies.gossip.net.living.sites import SiteEnd


def training_loader(loader: Any, readers: Readers) -> NodeLoader:
    """Wrap a user's training loader, or refuse it."""
    if isinstance(loader, NodeLoader):
        # Lightning puts our wrappers into a user's CombinedLoader, which a second `fit` brings back.
        loader = loader.original
    if isinstance(readers.channel, SiteEnd):
        return own_loader(loader, readers)
    shards = shards_of(loader)
    if shards is not None and len(shards) != readers.nodes:
        raise UsageError(
            f"The data is split among {len(shards)} nodes, but the strategy has {readers.nodes}. "
            "Give both the same `nodes`."
        )
    if shards is not None and any(isinstance(shard, IterableDataset) for shard in shards):
        return StreamPerNode(loader, shards, readers)
    if is_indexed(loader):
        return IndexedLoader(loader, shards, readers)
    if shards is not None:
        raise UsageError(f"Data that is split by node needs a plain DataLoader, not a {type(loader).__name__}.")
    return DealtStream(loader, None, readers)
