"""A pytest plug-in: a Trainer that is given no strategy gets `GossipStrategy(nodes=1)`."""

import functools

import lightning.pytorch as pl

from litflock.strategies import GossipStrategy


def pytest_configure():
    build = pl.Trainer.__init__

    @functools.wraps(build)
    def build_with_gossip(self, *args, **kwargs):
        has_one_process = kwargs.get("devices", "auto") in ("auto", 1) and kwargs.get("num_nodes", 1) == 1
        if kwargs.get("strategy", "auto") == "auto" and has_one_process:
            kwargs["strategy"] = GossipStrategy(nodes=1)
        build(self, *args, **kwargs)

    pl.Trainer.__init__ = build_with_gossip
