"""`litflock store`."""

from dataclasses import dataclass

from litflock.config.fields import Config, flag


@dataclass(frozen=True, kw_only=True)
class StoreConfig(Config):
    """Keep a gossip job's list of living hosts apart from its workers, so that it can outlive its rank 0 too."""

    host: str = flag(
        "127.0.0.1", "This machine's address. The store listens on all its networks, so you must trust them."
    )
    port: int = flag(29500, "The port that the job's --store names.", low=1, high=65535)


def serve(config: StoreConfig) -> None:
    """It ends only on a signal."""
    from litflock.strategies.gossip.net.living.hosts import serve_store

    serve_store(config.port)
