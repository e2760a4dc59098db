"""A node's own code may ask for what concerns all nodes, such as a checkpoint. Its turn then takes a break."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.nodes import Nodes


class Breaks:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        #: While a hook runs, the checkpoints that it has asked for, by their paths.
        self._saves: dict[str, Callable[[], None]] | None = None

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Around all turns of one hook. A step cannot take a break, since its graph holds the node's weights."""
        saves = self._saves = {}
        try:
            yield
        finally:
            self._saves = None
        if len(self._nodes.channel.ranks) > self._nodes.channel.size:
            # The file was there when the first node's call returned, but without what the hook then did to the others.
            for save in saves.values():
                save()

    @contextmanager
    def taken(self, call: str) -> Iterator[None]:
        if self._nodes.active is None:
            yield
            return
        if self._saves is None:
            raise UnsupportedError(
                f"{call} was called in the middle of one node's step, where the other nodes have not taken theirs. "
                "Call it in a batch or epoch hook, such as on_train_batch_end."
            )
        with self._nodes.turn_paused():
            yield

    def save_checkpoint(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        """In place of the Trainer's. Every node's hook makes the same call, but processes hold unequal numbers."""
        if self._saves is not None and self._nodes.active is not None:
            if str(filepath) in self._saves:
                return
            self._saves[str(filepath)] = partial(save, filepath, *args, **kwargs)
        with self.taken("save_checkpoint"):
            save(filepath, *args, **kwargs)
