"""What is different about a node's turn under Opacus."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning.pytorch.callbacks import WeightAveraging

from litflock.common.lightning import is_instance
from litflock.strategies.gossip.adapter.loaders.private import PrivateSampling
from litflock.strategies.gossip.adapter.privacy.accounts import Accounts
from litflock.strategies.gossip.adapter.run import Run
from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.site.entries import same_bits
from litflock.strategies.gossip.site.streams import seed_generators


class PrivateTurns:
    """Stands in for `Nodes.each`. A turn shows the node's account, and may write no tensor that bypasses the noise."""

    def __init__(self, run: Run, sampling: PrivateSampling, accounts: Accounts) -> None:
        self._run, self._each, self._sampling, self._accounts = run, run.nodes.each, sampling, accounts
        callbacks, tensors = run.trainer.callbacks, run.nodes.tensors  # type: ignore[attr-defined]
        # What these hold follows from the weights alone.
        averages = tuple(f"[{each.state_key}/" for each in callbacks if is_instance(each, WeightAveraging))
        self._buffers = [name for name in tensors.layout.buffers if not name.startswith(averages)]
        self._untrained = [*self._buffers, *tensors.layout.frozen]

    def __call__(self, call: Callable[[int], Any], purpose: str, **options: Any) -> list[Any]:
        run, accounts = self._run, self._accounts
        # A hook may keep a moving average of the weights in frozen parameters.
        names = self._untrained if purpose.endswith("_step") else self._buffers

        def turn(slot: int) -> Any:
            node = run.nodes.numbers[slot]
            accounts.show(node)
            if purpose in ("training_step", "transfer") and run.trainer.training:
                # With known dropout masks, one more record would show in how it shifts those of the others.
                seed_generators(self._sampling.seed(node, purpose, run.position.batches), run.channel.device)
            with self._unwritten(names, slot, purpose) if names and purpose != "map" else nullcontext():
                return call(slot)

        try:
            return self._each(turn, purpose, **options)
        finally:
            accounts.show()

    @contextmanager
    def _unwritten(self, names: list[str], slot: int, purpose: str) -> Iterator[None]:
        tensors = self._run.nodes.tensors
        before = {name: tensors.stacks[name][slot].clone() for name in names if name not in tensors.shared}
        try:
            yield
        finally:
            tensors.synchronize()
            # A tensor that was held once is per node after a write, and the other slots have it as it was.
            split = [name for name in names if name not in before and name not in tensors.shared]
            before.update({name: tensors.stacks[name][slot - 1] for name in split})
            written = [name for name, value in before.items() if not same_bits(value, tensors.stacks[name][slot])]
            # An error ends in an average, and may end in a checkpoint.
            for name in written:
                tensors.stacks[name][slot] = before[name]
                tensors.restage()
        if written:
            raise UnsupportedError(
                f"{written[0]} was changed in {purpose}. It would reach other nodes and checkpoints without Opacus's "
                "clipping and noise. If it belongs to a BatchNorm, use GroupNorm or keep the layer in eval mode. "
                "Otherwise hold the value in a plain attribute, which stays on its node."
            )
