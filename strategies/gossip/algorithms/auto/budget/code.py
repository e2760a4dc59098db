"""What the nodes have not sent yet, and what they have learnt of the gradient's shape.

A node adds its gradient to a residual, and takes out of that what it has sent (error feedback), so nothing is lost.
All nodes send the same coefficients, so the code is linear: the sum of their messages is the message of their sum.

Skew still reaches the rounding, because a skewed node's gradient is many times the pooled one. So each node tracks its
drift, which is how its own gradient differs, and leaves that out. The nodes' drifts always add up to zero.
"""

import math
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from litflock.strategies.gossip.algorithms.auto.budget.basis import MEMORY, Basis
from litflock.strategies.gossip.algorithms.auto.budget.coded_sum import Result
from litflock.strategies.gossip.algorithms.auto.budget.schedule import OCTAVE, Plan, plans_for
from litflock.strategies.gossip.algorithms.auto.budget.tiles import FEWEST_BITS, TILE, bytes_of
from litflock.strategies.gossip.algorithms.base import Step
from litflock.strategies.gossip.algorithms.precision import wide_dtype

#: How much of a node's difference goes into its drift for each step that it was gathered over, and at most.
_DRIFT_RATE, _MOST_OF_DRIFT = 0.07, 0.5
_SHORTEST_WINDOW, _LONGEST_WINDOW = 4, 64
#: Until the bases fit, what is left over is dropped. It would come in bursts, which Adam remembers for the whole run.
_WINDOWS_TO_LEARN = 2
_TURNS_PER_DOUBLING, _MOST_WINDOWS_PER_TURN = 4, 8
#: How far below the median a parameter's level may lie. One that has had no gradient so far may yet get one.
_LOWEST_LEVEL = -3 * OCTAVE
#: A message below this size is not worth sending in parts. A larger one is cut at these shares of the parameters.
_SIZE_FOR_PARTS, _CUTS = 2**16, (0.08, 0.35)


class Code:
    """Its state is in the `Step` that each call is given. A step's message has about `size` bytes."""

    def __init__(self, shapes: Sequence[Sequence[int]], size: int, is_adaptive: bool) -> None:
        # An adaptive optimizer takes steps as long on small gradients as on large ones, so layers count more alike.
        self._damping = 2 if is_adaptive else 1
        self._bases = [Basis(f"code/{index}", shape) for index, shape in enumerate(shapes)]
        self._sizes = [basis.size for basis in self._bases]
        starts = [0, *accumulate(basis.tiles for basis in self._bases)]
        self._tiles_of = [slice(*ends) for ends in pairwise(starts)]
        self._tiles = starts[-1]
        cuts = [int(np.searchsorted(starts, share * self._tiles, "right")) - 1 for share in _CUTS]
        edges = sorted({0, *(cut for cut in cuts if size >= _SIZE_FOR_PARTS and starts[cut]), len(shapes)})
        #: The parameters that are sent together, in the order in which a backward pass is likely to finish them.
        self.parts = [range(*ends) for ends in pairwise(edges)][::-1]
        self._tiles_of_parts = [slice(starts[part.start], starts[part.stop]) for part in self.parts]
        # One more tile is always zero. It fills the places that a plan has left over.
        self._parameter_of = np.repeat(range(len(shapes) + 1), [*np.diff(starts), 1])
        # Tiles go at different steps, so only a sum over enough steps to send them all shows how they go together.
        steps_for_all = math.ceil(self._tiles * int(bytes_of(np.array(FEWEST_BITS))) / max(1, size))
        self._window = min(max(steps_for_all, _SHORTEST_WINDOW), _LONGEST_WINDOW)
        #: Each tile's level, and for each parameter its tiles' levels above its own.
        self._levels: NDArray[np.int32] | None = None
        self._within: list[NDArray[np.int32]] = []

    def start(self, step: Step) -> None:
        like = step.x.new_empty(0, dtype=wide_dtype(step.x))
        for name in ("residual", "drift"):
            step.state[name] = like.new_zeros(len(step.links.nodes), self._tiles + 1, TILE)
        step.state["owner"] = step.links.nodes.clone()
        for basis in self._bases:
            basis.start(step.shared, like)
        step.shared["code/window"] = like.new_zeros(self._tiles + 1, TILE)
        step.shared["code/steps"] = torch.tensor(0, device="cpu")
        step.shared["code/ages"] = torch.ones(self._tiles + 1, dtype=torch.int32, device="cpu")
        step.shared["code/energies"] = torch.zeros(len(self._bases), dtype=torch.float64, device="cpu")
        step.shared["code/levels"] = torch.zeros(len(self._bases), dtype=torch.int32, device="cpu")
        self._levels = None

    def clear(self, step: Step) -> None:
        """Once a node's part is missing, the others' residuals and drifts no longer cancel, and are worse than none."""
        step.state["residual"].zero_()
        step.state["drift"].zero_()
        step.state["owner"].copy_(step.links.nodes)

    def plans(self, step: Step, nodes: int, size: int) -> tuple[list[Plan], int]:
        """One for each part, with `size` bytes for each node to sum. The number is a check of what they rest on."""
        levels, ages = self._arranged(step), _ages(step)[:-1]
        plans = plans_for(levels, ages, self._tiles_of_parts, nodes, size)
        # A node that has been given a copy of another's residual differs too.
        misplaced = int((step.links.nodes - step.state["owner"]).sum())
        return plans, zlib.crc32(levels.data, (size + int(step.shared["code/steps"])) % 2**32) + misplaced

    def add(self, step: Step, part: range, gradients: Sequence[Tensor], shares: Tensor) -> None:
        """`gradients` are [k, size] for each parameter, and `shares` [k] is how much each node counts."""
        self._arranged(step)
        for index, gradient in zip(part, gradients, strict=True):
            residual = step.state["residual"][:, self._tiles_of[index]]
            tiles = self._bases[index].to_tiles(step.shared, gradient.to(residual.dtype))
            residual.addcmul_(tiles, shares.view(-1, 1, 1))

    def due(self, step: Step, part: range, plan: Plan) -> Tensor:
        """What each node held has to send, as [k, n, count, TILE]. Call it once a step for each part."""
        residual, whole = step.state["residual"], self._tiles_of_parts[self.parts.index(part)]
        residual[:, whole].sub_(step.state["drift"][:, whole])
        tiles = torch.from_numpy(plan.tiles).to(residual.device)
        return residual.index_select(1, tiles.flatten()).view(len(residual), *tiles.shape, TILE)

    def settle(self, step: Step, part: range, plan: Plan, result: Result, shares: Tensor) -> None:
        """Take what was sent out of the residuals, and put its sum into `step.grad`."""
        numbers, ages, device = plan.tiles.ravel(), _ages(step), step.grad.device
        tiles, total, own = torch.from_numpy(numbers).to(device), result.total.flatten(0, 1), result.own.flatten(1, 2)
        # The optimizer skips a parameter that nobody has used, so for its tiles this step does not count.
        counts = np.append(result.notes.is_used, False)[np.minimum(self._parameter_of[numbers] - part.start, len(part))]
        if not result.notes.is_used.all():
            for values in total, own:
                values.mul_(torch.from_numpy(counts).to(device).unsqueeze(1))
        rates = torch.from_numpy(np.minimum(_DRIFT_RATE, _MOST_OF_DRIFT / ages[numbers])).to(total).unsqueeze(1)
        for residual, drift, sent, share in zip(step.state["residual"], step.state["drift"], own, shares, strict=True):
            residual.index_copy_(0, tiles, residual.index_select(0, tiles).sub_(sent))
            change = sent.addcmul_(total, -share)
            drift.index_copy_(0, tiles, drift.index_select(0, tiles).addcmul_(change, rates))
        window = step.shared["code/window"]
        window.index_copy_(0, tiles, window.index_select(0, tiles).add_(total))
        ages[numbers[counts]] = 0
        for index, is_used in zip(part, result.notes.is_used, strict=True):
            whole = self._tiles_of[index]
            if is_used:
                ages[whole] += 1
            else:
                step.state["residual"][:, whole].add_(step.state["drift"][:, whole])
        self._decode(step, part, numbers, total)

    def end_step(self, step: Step) -> None:
        """After all parts have been settled."""
        shared = step.shared
        shared["code/steps"] = shared["code/steps"].cpu() + 1
        windows, within = divmod(steps := int(shared["code/steps"]), self._window)
        if steps <= _WINDOWS_TO_LEARN * self._window:
            step.state["residual"].zero_()
        if within:
            return
        pairs = zip(self._bases, self._tiles_of, strict=True)
        energies = [basis.observe(shared, shared["code/window"][tiles], windows) for basis, tiles in pairs]
        shared["code/energies"] = shared["code/energies"].cpu() + torch.tensor(energies, dtype=torch.float64)
        shared["code/window"].zero_()
        # What has never been sent would seem to have no gradient, and then wait for long.
        if _ages(step)[:-1].max() <= steps:
            self._turn(step, windows)
            self._weigh_parameters(step)

    def _decode(self, step: Step, part: range, numbers: NDArray[np.int64], total: Tensor) -> None:
        source = np.full(self._tiles + 1, len(numbers))
        source[numbers] = np.arange(len(numbers))
        sources, values = torch.from_numpy(source).to(total.device), torch.cat([total, total.new_zeros(1, TILE)])
        gradients = step.grad.split(self._sizes, dim=1)
        for index in part:
            if self._sizes[index]:
                tiles = values.index_select(0, sources[self._tiles_of[index]])
                gradients[index].copy_(self._bases[index].from_tiles(step.shared, tiles.unsqueeze(0)))

    def _turn(self, step: Step, windows: int) -> None:
        """Take new bases, and carry what has not been sent over into them."""
        shared = step.shared
        if not _is_due(windows, _TURNS_PER_DOUBLING):
            return
        for index, (basis, tiles) in enumerate(zip(self._bases, self._tiles_of, strict=True)):
            if not basis.turns or (basis.is_large and not _is_due(windows, 1)):
                continue
            tables = [step.state[name][:, tiles] for name in ("residual", "drift")]
            plain = [basis.from_tiles(shared, table) for table in tables]
            basis.turn(shared)
            self._within[index] = basis.arrange(shared, step.x.device)
            for table, rows in zip(tables, plain, strict=True):
                table.copy_(basis.to_tiles(shared, rows))

    def _weigh_parameters(self, step: Step) -> None:
        shared = step.shared
        energies = shared["code/energies"]
        levels = (energies.clamp(min=1e-60).log2() * OCTAVE).round().int()
        seen = levels.repeat_interleave(torch.tensor([basis.tiles for basis in self._bases]) * (energies > 0))
        levels = (levels - (seen.median() if len(seen) else 0)).clamp(min=_LOWEST_LEVEL)
        shared["code/levels"] = levels // self._damping
        shared["code/energies"] = energies * MEMORY
        self._levels = self._joined(step, self._within)

    def _arranged(self, step: Step) -> NDArray[np.int32]:
        """Each tile's level."""
        if self._levels is None:
            self._within = [basis.arrange(step.shared, step.x.device) for basis in self._bases]
            self._levels = self._joined(step, self._within)
        return self._levels

    def _joined(self, step: Step, within: list[NDArray[np.int32]]) -> NDArray[np.int32]:
        return np.concatenate(within) + step.shared["code/levels"].cpu().numpy()[self._parameter_of[:-1]]


def _is_due(windows: int, per_doubling: int) -> bool:
    """The gradient's shape changes most at the start, so turns come so often each time the run's length doubles."""
    return windows % min(max(1, 2 ** (windows.bit_length() - 1) // per_doubling), _MOST_WINDOWS_PER_TURN) == 0


def _ages(step: Step) -> NDArray[np.int32]:
    """For each tile, the steps whose gradients wait in it. Writing to them changes the state."""
    ages = step.shared["code/ages"] = step.shared["code/ages"].cpu()
    return ages.numpy()
