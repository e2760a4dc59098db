"""Hands the calls of some torch functions to our own."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Intercepting(TorchFunctionMode):
    """A handler gets the real function, and then its arguments."""

    def __init__(self, handlers: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._handlers = handlers
        self._functions = tuple(handlers)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._functions:
            return self._handle(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    @torch.compiler.disable
    def _handle(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._handlers[func](func, *args, **kwargs)
