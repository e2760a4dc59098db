"""One node's gradient goes through Opacus's own clipping and noise, in a way that shows nothing else of its batch."""

import warnings
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litflock.strategies.gossip.adapter.internals import replaced
from litflock.strategies.gossip.adapter.loaders.base import NodeLoader
from litflock.strategies.gossip.adapter.loaders.private import PrivateSampling
from litflock.strategies.gossip.adapter.privacy.accounts import Accounts
from litflock.strategies.gossip.adapter.privacy.opacus_parts import adapts_its_bound, clips_in_backward
from litflock.strategies.gossip.adapter.privacy.refusals import SKIPS_STEPS
from litflock.strategies.gossip.adapter.training import Fit
from litflock.strategies.gossip.errors import UnsupportedError

#: Where the Mersenne Twister's 624 words lie in the state of a CPU generator, at 8 bytes each.
_TWISTER_WORDS = slice(24, 24 + 624 * 8)


class Mechanism:
    """Stands in for one DPOptimizer's `pre_step`."""

    def __init__(self, fit: Fit, index: int, loader: NodeLoader, sampling: PrivateSampling, accounts: Accounts) -> None:
        run, self._attendance = fit.run, fit.attendance
        self._run, self._index, self._loader, self._sampling, self._accounts = run, index, loader, sampling, accounts
        optimizer: Any = run.trainer.optimizers[index]
        self.optimizer, self._pre_step = optimizer, optimizer.pre_step
        self._is_poisson = sampling.is_poisson or hasattr(loader, "sample_rate")
        #: The latest batch with a step, and how many steps each node has taken in it.
        self._batch, self._steps = -1, Counter[int]()
        #: The batches that the run had done at the latest automatic step, or when this `fit` began.
        self._batches_done = run.position.batches

    def release_all(self) -> None:
        """Under automatic optimization, make every node's gradient private before anything reads it."""
        run, optimizer = self._run, self.optimizer
        # Counted here, since the number of batches that gave a gradient may depend on the records.
        batches, self._batches_done = run.position.batches + 1 - self._batches_done, run.position.batches + 1

        def release(_: int) -> None:
            self._release(batches)
            with replaced(optimizer.original_optimizer, "zero_grad", lambda set_to_none: None):
                type(optimizer).zero_grad(optimizer)

        run.nodes.each(release, "privacy", with_grads=True)
        if not run.nodes.count and self._loader.is_pooled:
            self._charge_pool(batches)
            self._accounts.show()

    def release_by_hand(self, closure: Any = None) -> bool:
        """The module steps the optimizer itself, in a node's turn."""
        self._release(None)
        return True

    def _release(self, batches: int | None) -> None:
        optimizer, accounts, node = self.optimizer, self._accounts, self._node()
        if optimizer._step_skip_queue:
            raise UnsupportedError(SKIPS_STEPS)
        if self._batch != self._run.position.batches:
            self._batch, self._steps = self._run.position.batches, Counter()
        earlier, is_first_node = self._steps[node], self._steps[node] == max(self._steps.values(), default=0)
        self._steps[node] += 1
        is_empty = self._prepare_samples(node)
        batches = batches or optimizer.accumulated_iterations
        with ExitStack() as stack:
            stack.enter_context(replaced(optimizer, "step_hook", None))
            if not optimizer.secure_mode:
                stream = self._sampling.generator(node, "noise", f"{self._index}/{self._batch}/{earlier}")
                generator = torch_generator(stream, optimizer.params[0].device)
                stack.enter_context(replaced(optimizer, "generator", generator))
            if size := self._expected_size(node):
                # Opacus multiplies this by the batches that it has seen.
                per_seen = size * batches / optimizer.accumulated_iterations
                stack.enter_context(replaced(optimizer, "expected_batch_size", per_seen))
            if adapts_its_bound(optimizer):
                optimizer.max_grad_norm = accounts.clipping_bound(node, self._index) or float(optimizer.max_grad_norm)
                if self._is_poisson or is_empty:
                    adapt = partial(self._adapt_bound, optimizer.update_max_grad_norm, (size or 1) * batches, is_empty)
                    stack.enter_context(replaced(optimizer, "update_max_grad_norm", adapt))
            self._pre_step()
        if adapts_its_bound(optimizer):
            accounts.keep_clipping_bound(node, self._index, float(optimizer.max_grad_norm))
        if not self._loader.is_pooled:
            accounts.charge([node], optimizer, batches, 1)
        elif is_first_node:
            self._charge_pool(batches)
        accounts.show(node)

    def _node(self) -> int:
        nodes = self._run.nodes
        if nodes.active is None:
            raise UnsupportedError("Under gossip, step the optimizers in training_step or in a batch or epoch hook.")
        return nodes.numbers[nodes.active]

    def _charge_pool(self, batches: int) -> None:
        """Any record may be in the batch of each node that trains now, on whichever process."""
        self._accounts.charge(self._run.channel.held, self.optimizer, batches, len(self._attendance.present))

    def _expected_size(self, node: int) -> float | None:
        """Opacus has worked its own out from all nodes' records and one node's steps."""
        loader, planned = self._loader, self.optimizer.expected_batch_size
        if hasattr(loader, "sample_rate"):
            return loader.sample_rate * len(loader.dataset)
        if not (size := getattr(loader, "batch_size", None)):
            return planned
        size = min(size, loader.sample_counts[node]) if loader.sample_counts else size
        return size if self._is_poisson else min(size, planned or size)

    def _prepare_samples(self, node: int) -> bool:
        """A step must not show whether its batch was empty, skipped or not finite. True if it has no sample."""
        parameters = self.optimizer.params
        gradients = [each.grad for each in parameters if each.grad is not None]
        if clips_in_backward(self.optimizer):
            for parameter in (each for each in parameters if each.grad is None):
                parameter.grad = torch.zeros_like(parameter)
            return False
        samples = [_parts(getattr(each, "grad_sample", None)) for each in parameters]
        sizes = [len(part) for parts in samples for part in parts]
        # A gradient that has come past Opacus's hooks is left for Opacus to complain of.
        if not any(sizes) and (sizes or not any(each.any() for each in gradients)):
            for parameter in parameters:
                parameter.grad_sample = parameter.new_zeros(1, *parameter.shape)
            return True
        if gradients and not torch.stack([each.sum() for each in gradients]).isfinite().all():
            warnings.warn(
                f"A record of node {node} has a gradient with NaN or infinity. It counts as zero, since to stop would "
                "tell the other nodes of it. Check the data there, or lower the learning rate.",
                stacklevel=2,
            )
            for of_one_batch in zip(*samples, strict=False):
                is_finite = torch.stack([each.unsqueeze(1).flatten(1).isfinite().all(1) for each in of_one_batch]).all(
                    0
                )
                for each in of_one_batch:
                    each[~is_finite] = 0
        return False

    def _adapt_bound(self, update: Any, expected: float, is_empty: bool) -> None:
        """Opacus divides by the batch's true size, which has had no noise. Here each record counts ±1/2 instead."""
        optimizer = self.optimizer
        centred = optimizer.unclipped_num - optimizer.sample_size / 2 - is_empty / 2
        optimizer.unclipped_num, optimizer.sample_size = centred + expected / 2, expected
        update()


def torch_generator(source: np.random.Generator, device: torch.device) -> torch.Generator:
    generator = torch.Generator(device).manual_seed(int(source.integers(2**63)))
    if device.type == "cpu":
        # Here a seed has only 32 bits: few enough to try them all, and for two steps of a run to get the same noise.
        state = generator.get_state()
        state[_TWISTER_WORDS] = torch.from_numpy(source.integers(2**32, size=624)).view(torch.uint8)
        generator.set_state(state)
    return generator


def _parts(samples: Tensor | list[Tensor] | None) -> list[Tensor]:
    """One tensor for each backward pass."""
    return [] if samples is None else samples if isinstance(samples, list) else [samples]
