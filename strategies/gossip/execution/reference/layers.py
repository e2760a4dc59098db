"""The layers as they are during a training pass: each gets a subclass of its own class, which is taken away again.

A subclass leaves the module's attributes, hooks and state dict alone, and every back end sees through it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from traceback import walk_stack
from typing import Any

import torch
import torch.nn.functional as F
from lightning_utilities import apply_to_collection
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from litflock.strategies.gossip.errors import UnsupportedError
from litflock.strategies.gossip.execution.fx.reference_norm import ReferenceNorm, normalized
from litflock.strategies.gossip.execution.lockstep.batch_norm import BatchNormCall
from litflock.strategies.gossip.execution.lockstep.intercepting import Intercepting

#: Inside an entrance, the reference's rows and the input that they are part of.
_entered: ContextVar[tuple[int, Tensor] | None] = ContextVar("entered", default=None)
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)


class Rows:
    """The reference for one part of the network, in any size that the part is called with."""

    # With no `__dict__`, the fused path does not search it for changes.
    __slots__ = ("_draw", "_drawn", "_usual", "count")

    def __init__(self, count: int, draw: Callable[[torch.Size], Tensor], usual: Tensor) -> None:
        self.count = count
        self._draw = draw
        self._drawn: dict[Any, Tensor] = {}
        self._usual = self.like(usual)

    def like(self, batch: Tensor) -> Tensor:
        if isinstance(batch, fx.Proxy):
            # For another size the trace fails, and the next back end takes over.
            return self._usual
        if (key := (batch.shape[1:], batch.dtype, batch.device)) not in self._drawn:
            if len(self._drawn) > 8:
                self._drawn.clear()
            with torch.inference_mode(False):
                self._drawn[key] = self._draw(batch.shape[2:]).to(batch.device, batch.dtype)
        return self._drawn[key]


def entrance(kind: type[nn.Module], rows: Rows) -> type[nn.Module]:
    """Puts the reference in front of the batch, and takes it out of the result."""

    @wraps(kind.forward)
    def forward(self: nn.Module, batch: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _entered.get() is not None:
            return kind.forward(self, batch, *args, **kwargs)
        joined = _joined(rows.like(batch), batch)
        token = _entered.set((rows.count, joined))
        try:
            with Intercepting(dict.fromkeys(_DROPOUTS, _sparing_reference)):
                result = kind.forward(self, joined, *args, **kwargs)
        finally:
            _entered.reset(token)
        return apply_to_collection(result, (Tensor, fx.Proxy), lambda each: each[rows.count :], allow_frozen=True)

    return _subclass(kind, forward=forward)


def norm(layer: nn.Module, name: str, reference: ReferenceNorm | None) -> type[nn.Module]:
    """With no `reference`, for a layer that no entrance is known to lead to."""
    kind, identity = type(layer), id(layer)

    def forward(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.training:
            return kind.forward(self, input, *args, **kwargs)
        # The fused path runs the layers of a copy one by one, and checkpointing runs them again going back.
        if reference is None or not (_entered.get() or id(self) != identity or _is_checkpointed()):
            raise UnsupportedError(
                f"The BatchNorm {name} was reached in another way than in the first batches, so its input has no "
                "reference rows. Call it through the same module in every step, or let the nodes share a gradient."
            )
        with Intercepting({F.batch_norm: partial(_batch_norm, reference)}):
            return kind.forward(self, input, *args, **kwargs)

    is_plain = kind.forward is _BatchNorm.forward
    return _subclass(kind, forward=forward, **({"reference_norm": reference} if is_plain else {}))


def stochastic_depth(kind: type[nn.Module]) -> type[nn.Module]:
    def forward(self: nn.Module, input: Tensor) -> Tensor:
        return _sparing_reference(partial(kind.forward, self), input)

    return _subclass(kind, forward=forward)


@contextmanager
def as_classes(classes: Mapping[nn.Module, type[nn.Module]]) -> Iterator[None]:
    before = {layer: type(layer) for layer in classes}
    try:
        for layer, kind in classes.items():
            layer.__class__ = kind
        yield
    finally:
        for layer, kind in before.items():
            layer.__class__ = kind


def _batch_norm(reference: ReferenceNorm, real: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """It stands in for the function, so that a subclass of BatchNorm does all else as it is written."""
    call = BatchNormCall(*args, **kwargs)
    if not call.training:
        return real(*args, **kwargs)
    if isinstance(call.input, fx.Proxy):
        raise NotImplementedError("A BatchNorm with a forward of its own cannot be traced.")
    output, mean, variance = normalized(call.input, reference, call.weight, call.bias, call.eps)
    with torch.no_grad():
        for running, value in (call.running_mean, mean), (call.running_var, variance):
            if running is not None:
                running.copy_(value)
    return output


def _sparing_reference(drop: Callable[..., Tensor], input: Tensor, **options: Any) -> Tensor:
    """The reference passes as in evaluation, so it is the same at every site. A trace is checked against a real run."""
    entered = _entered.get()
    # Going back, checkpointing draws the masks again without us.
    if entered is None or not options.get("training", True) or _is_checkpointed():
        return drop(input, **options)
    rows, joined = entered
    if not isinstance(input, fx.Proxy) and input.shape[:1] != joined.shape[:1]:
        return drop(input, **options)
    return torch.cat([input[:rows], drop(input[rows:], **options | ({"inplace": False} if options else {}))])


def _joined(reference: Tensor, batch: Tensor) -> Tensor:
    joined = torch.cat([reference, batch])
    is_channels_last = not isinstance(batch, fx.Proxy) and batch.dim() == 4 and batch.stride(1) == 1 < batch.shape[1]
    return joined.contiguous(memory_format=torch.channels_last) if is_channels_last else joined


def _is_checkpointed() -> bool:
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in walk_stack(None))


def _subclass(kind: type[nn.Module], **members: Any) -> type[nn.Module]:
    def initialize(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        """A slice of a `Sequential` is built by its class, and is not the same layer."""
        self.__class__ = kind
        kind.__init__(self, *args, **kwargs)

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), {"__init__": initialize, **names, **members})
