"""Whether a network's forward does more than compute. A fused pass runs its Python once, not once per node."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from litflock.strategies.gossip.execution.errors import ChangesState, NotFusable
from litflock.strategies.gossip.execution.network import Network
from litflock.strategies.gossip.site.attributes.arrays import are_same_arrays
from litflock.strategies.gossip.site.streams import drawn_outside_torch, set_torch_state, torch_state
from litflock.strategies.gossip.site.torch_internals import address_of, edit_count

_OUTPUT = frozenset({"print", "write", "writelines", "writerow", "send", "sendall"})
#: What these write, they write once in a process: the warnings of Python and of libraries, and the import system.
_ONCE = ("warnings", "importlib._bootstrap")


def watched_call(
    run: Callable[[], Any], network: Network, inputs: Sequence[Tensor], device: torch.device, minds_output: bool
) -> tuple[Any, NotFusable | None]:
    """The result of `run` and its effect. Without one, the buffers and torch's generators are put back."""
    layers = list(network.called.modules())
    buffers = [
        (layer._buffers, key, each) for layer in layers for key, each in layer._buffers.items() if each is not None
    ]
    trained = [each for each in network.called.parameters() if each.requires_grad]
    frozen = [each for each in network.called.parameters() if not each.requires_grad]
    settings = network.settings()
    generators = torch_state(device)
    others = drawn_outside_torch()
    contents = [(each, each.detach().clone()) for each in (*inputs, *trained)]
    versions = [_version(each) for each in frozen]
    buffer_contents = [each.clone() for _, _, each in buffers]
    written: list[str] = []
    with _noting_output(written, minds_output):
        result = run()
    try:
        changes_settings = network.settings() != settings
    except NotFusable:
        changes_settings = True
    if changes_settings:
        return result, ChangesState("the network's forward changes its own attributes, or a variable outside it")
    if written:
        return result, NotFusable(f"the network's forward calls {written[0]}")
    if drawn_outside_torch() != others:
        return result, NotFusable("the network's forward draws random numbers from NumPy or Python")
    if versions != [_version(each) for each in frozen] or not all(are_same_arrays(now, old) for now, old in contents):
        return result, NotFusable("the network's forward changes its weights or its inputs in place")
    for (table, key, buffer), old in zip(buffers, buffer_contents, strict=True):
        table[key] = buffer
        if not are_same_arrays(buffer, old):
            buffer.data.copy_(old)
    set_torch_state(generators, device)
    return result, None


@contextmanager
def _noting_output(written: list[str], is_wanted: bool) -> Iterator[None]:
    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _OUTPUT and not _happens_once(frame):
            written.append(function.__name__)

    # A profiler of the user's has the hook, and could not be given it back.
    watches = is_wanted and sys.getprofile() is None
    try:
        if watches:
            sys.setprofile(note)
        yield
    finally:
        if watches:
            sys.setprofile(None)


def _happens_once(frame: FrameType) -> bool:
    for caller, _ in walk_stack(frame):
        if caller.f_code is watched_call.__code__:
            break
        if caller.f_globals.get("__name__") in _ONCE or caller.f_code.co_name.endswith("_once"):
            return True
    return False


def _version(tensor: Tensor) -> Any:
    return address_of(tensor), edit_count(tensor)
