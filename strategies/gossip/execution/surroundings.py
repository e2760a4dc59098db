"""What a step may have set up around its call of the network. Other nodes' steps must not run inside any of it."""

import ast
import linecache
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from traceback import walk_stack
from types import FrameType

import torch
from torch import Tensor, nn

from litflock.strategies.gossip.execution.errors import NotFusable, attempt
from litflock.strategies.gossip.site.torch_internals import address_of, has_gradient_hook

#: Blocks that change nothing but what `torch_modes` reads, or nothing at all.
_HARMLESS = frozenset({"no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "nullcontext"})


@contextmanager
def no_checkpointing() -> Iterator[None]:
    """Refuses a forward pass that uses gradient checkpointing, which a fused one would drop."""
    reason = "the network uses gradient checkpointing, or other hooks on the tensors that it saves"
    try:
        with ExitStack() as stack:
            if torch.is_grad_enabled():
                attempt(reason, stack.enter_context, torch.autograd.graph.disable_saved_tensors_hooks(reason))
            yield
    except NotFusable as error:
        if reason in str(error):
            raise NotFusable(reason) from None
        raise


def tensor_tables(module: nn.Module) -> list[Mapping[str, Tensor | None]]:
    return [table for layer in module.modules() for table in (layer._parameters, layer._buffers) if table]


def held_tensors(tables: Sequence[Mapping[str, Tensor | None]]) -> Hashable:
    """Differs while a step has swapped a weight for another, frozen one, or put a hook on one."""
    tensors = [each for table in tables for each in table.values() if each is not None]
    flags = [(each.requires_grad, has_gradient_hook(each)) for each in tensors]
    return tuple(map(id, tensors)), tuple(map(address_of, tensors)), tuple(flags)


def open_block(frame: FrameType) -> str | None:
    """The place of a `with` or `try ... finally` of the user's that is open in `frame` or its callers, if any.

    It might hold a lock, a timer or a global switch, which the next node would find taken.
    """
    for caller, line in walk_stack(frame):
        home = caller.f_globals.get("__name__", "")
        file = caller.f_code.co_filename
        if not home.startswith(("torch.", "litflock.strategies.")) and line in _lines_in_blocks(file):
            return f"{file}:{line}"
    return None


@cache
def _lines_in_blocks(file: str) -> frozenset[int]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        # The file was edited after it was imported, or it is a notebook's cell.
        return frozenset()
    blocks = [
        node.body
        for node in ast.walk(tree)
        if (isinstance(node, ast.With) and not all(map(_is_harmless, node.items)))
        or (isinstance(node, ast.Try) and node.finalbody)
    ]
    return frozenset(line for body in blocks for statement in body for line in _own_lines(statement))


def _own_lines(statement: ast.AST) -> set[int]:
    """Without those of functions that it defines, which may run anywhere."""
    if isinstance(statement, ast.FunctionDef | ast.Lambda):
        return set()
    own = {statement.lineno} if isinstance(statement, ast.stmt | ast.expr) else set()
    return own.union(*map(_own_lines, ast.iter_child_nodes(statement)))


def _is_harmless(item: ast.withitem) -> bool:
    return ast.unparse(item.context_expr).partition("(")[0].rpartition(".")[2] in _HARMLESS
