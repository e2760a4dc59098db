"""Tensors and plain values between processes. torch's object collectives would unpickle, and so run a peer's code.

A message is the length of its header, the header as JSON, and then each tensor's bytes.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from litflock.common.errors import UsageError

_ALIGNMENT = 16
_CONTAINERS = {"list": list, "tuple": tuple, "set": set}
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_DTYPES = {name: dtype for name, dtype in _DTYPES.items() if not name.startswith("torch.q")}


class MalformedMessageError(ValueError):
    """The bytes are not what `encode` gives."""


def encode(value: Any) -> Tensor:
    """As bytes on the CPU. A mapping arrives as a dict, and a named tuple as a tuple."""
    tensors: list[Tensor] = []
    tree = _tagged(value, tensors)
    header = json.dumps([tree, [[str(each.dtype), list(each.shape)] for each in tensors]]).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    start = 8 + len(header)
    message = torch.zeros(start + sum(_padded(each.nbytes) for each in tensors), dtype=torch.uint8, device="cpu")
    message[:start] = torch.frombuffer(bytearray(len(header).to_bytes(8, "little") + header), dtype=torch.uint8)
    for tensor in tensors:
        message[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
        start += _padded(tensor.nbytes)
    return message


def decode(message: Tensor, device: torch.device | None = None, as_views: bool = False) -> Any:
    """The value. Tensors that lay on the sender's accelerator go to `device`, if that is given.

    Views of the message save a copy, but keep all of it alive, and would take it along into a checkpoint.
    """
    try:
        start = 8 + int.from_bytes(message[:8].numpy().tobytes(), "little")
        tree, layouts = json.loads(message[8:start].numpy().tobytes())
        tensors = []
        for name, shape in layouts:
            size = math.prod(shape) * _DTYPES[name].itemsize
            view = message[start : start + size].view(_DTYPES[name]).view(shape)
            tensors.append(view if as_views else view.clone())
            start += _padded(size)
        if start != len(message):
            raise ValueError(f"it has {len(message)} bytes, and its header says {start}")
        return _untagged(tree, tensors, device)
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise MalformedMessageError(f"A message from another process is malformed: {error}") from error


def all_gather_values(value: Any, group: Any = None, device: torch.device | None = None) -> list[Any]:
    """Every rank's value, in the order of the ranks."""
    own, ranks = encode(value).to(_device_of(group)), range(dist.get_world_size(group))
    sizes = [own.new_zeros(1, dtype=torch.int64) for _ in ranks]
    dist.all_gather(sizes, own.new_tensor([len(own)], dtype=torch.int64), group=group)
    lengths = torch.cat(sizes).tolist()
    messages = [own.new_empty(max(lengths)) for _ in ranks]
    dist.all_gather(messages, torch.nn.functional.pad(own, (0, max(lengths) - len(own))), group=group)
    return [decode(message[:length].cpu(), device) for message, length in zip(messages, lengths, strict=True)]


def broadcast_value(value: Any, source: int = 0, group: Any = None, device: torch.device | None = None) -> Any:
    """The value of the process whose global rank is `source`."""
    is_source = dist.get_rank() == source
    message = (encode(value) if is_source else torch.empty(0, dtype=torch.uint8, device="cpu")).to(_device_of(group))
    size = message.new_tensor([len(message)], dtype=torch.int64)
    dist.broadcast(size, source, group=group)
    message = message if is_source else message.new_empty(int(size))
    dist.broadcast(message, source, group=group)
    return value if is_source else decode(message.cpu(), device)


def _device_of(group: Any) -> torch.device:
    is_on_host = "cpu:" in dist.get_backend_config(group)
    return torch.device("cpu") if is_on_host else torch.device("cuda", torch.cuda.current_device())


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _tagged(value: Any, tensors: list[Tensor]) -> Any:
    """JSON's own scalars stay as they are. All else becomes a pair of its kind and its content."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tensors.append(torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="))))
        return ["array" if isinstance(value, np.ndarray) else "scalar", len(tensors) - 1]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and value.layout is torch.strided and str(value.dtype) in _DTYPES:
        tensors.append(value)
        return ["tensor" if value.is_cpu else "device tensor", len(tensors) - 1]
    if isinstance(value, Mapping):
        kind = "counter" if isinstance(value, Counter) else "dict"
        return [kind, [[_tagged(key, tensors), _tagged(item, tensors)] for key, item in value.items()]]
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [name, [_tagged(item, tensors) for item in value]]
    if isinstance(value, bytes):
        return ["bytes", value.hex()]
    if isinstance(value, PurePath):
        return ["path", str(value)]
    if isinstance(value, torch.dtype | torch.device):
        return [type(value).__name__, str(value)]
    raise UsageError(
        f"A {type(value).__name__} cannot pass between processes, which take only tensors, arrays and plain values "
        "from each other. Convert it, to a dict of its fields for example."
    )


def _untagged(tree: Any, tensors: list[Tensor], device: torch.device | None) -> Any:
    if tree is None or isinstance(tree, bool | int | float | str):
        return tree
    kind, content = tree
    match kind:
        case "tensor":
            return tensors[content]
        case "device tensor":
            return tensors[content].to(device or "cpu")
        case "array":
            return tensors[content].numpy()
        case "scalar":
            return tensors[content].numpy()[()]
        case "dict":
            return {_untagged(key, tensors, device): _untagged(item, tensors, device) for key, item in content}
        case "counter":
            return Counter(_untagged(["dict", content], tensors, device))
        case "dtype":
            return _DTYPES[content]
        case "device":
            return torch.device(content)
        case "bytes":
            return bytes.fromhex(content)
        case "path":
            return Path(content)
    return _CONTAINERS[kind](_untagged(item, tensors, device) for item in content)
