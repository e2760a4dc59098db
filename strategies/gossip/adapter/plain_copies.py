"""`deepcopy` and pickle during a run: the copy has none of our patches, and only the weights of the node on show."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.adapter.internals import original_attributes, replaced
from litflock.strategies.gossip.site.attributes.tables import COPY_KEYS


def keep_copies_plain(module: nn.Module, patched: Iterable[object], stack: ExitStack) -> None:
    """Until `stack` closes. Both `copy` and `pickle` look for their methods on the object before its class."""
    for thing in (*patched, *module.parameters(), *module.buffers()):
        for name, method in _copy_methods(thing).items():
            stack.enter_context(replaced(thing, name, method))
    state_dict = module.state_dict

    def state_dict_of_one_node(*args: Any, **kwargs: Any) -> Any:
        # The tensors stay views, since some callers write to them.
        state = state_dict(*args, **kwargs)
        for value in state.values():
            if type(value) is Tensor and not vars(value):
                vars(value).update(_copy_methods(value.detach()))
        return state

    stack.enter_context(replaced(module, "state_dict", state_dict_of_one_node))


def _copy_methods(thing: object) -> dict[str, Any]:
    return {name: partial(_call_plainly, thing, name) for name in COPY_KEYS if hasattr(type(thing), name)}


def _call_plainly(thing: Any, name: str, *args: Any) -> Any:
    with _plain(thing):
        return getattr(type(thing), name)(thing, *args)


@contextmanager
def _plain(thing: Any) -> Iterator[None]:
    # The result may refer to the `__dict__`, so that is a new one.
    attributes = vars(thing)
    view = thing.data if isinstance(thing, Tensor) else None
    object.__setattr__(thing, "__dict__", original_attributes(thing))
    if view is not None:
        # A view would take every node's weights along.
        with torch.inference_mode(view.is_inference()):
            thing.data = view.clone()
    try:
        yield
    finally:
        if view is not None:
            thing.data = view
        object.__setattr__(thing, "__dict__", attributes)
