"""`litflock store`."""

from dataclasses import dataclass

from litflock.config.fields import Config, flag

_DEFAULT_HOST = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class StoreConfig(Config):
    """Be the place where a gossip job's hosts meet. It also has a vote on which half of a split job goes on."""

    host: str = flag(
        _DEFAULT_HOST, "With another address it listens only there, and else on all networks, which you must trust."
    )
    port: int = flag(29500, "The port that the job's --store names.", low=1, high=65535)


def serve(config: StoreConfig) -> None:
    """It ends only on a signal."""
    from litflock.strategies.gossip.net.living.hosts import serve_store

    serve_store("::" if config.host == _DEFAULT_HOST else config.host, config.port)
