"""What a function's code names and does. It is all the reading of bytecode that gossip does, and a test pins it."""

import dis
from collections.abc import Iterator
from functools import cache
from types import CodeType

_HANDLES_OR_MATCHES = ("PUSH_EXC_INFO", "SETUP_FINALLY", "MATCH_")


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """Its attributes and globals, and its strings too, for `getattr(self, "name", default)`."""
    parts = (part for each in _with_inner(code) for part in (*each.co_names, *each.co_consts))
    return frozenset(part for part in parts if isinstance(part, str) and part.isidentifier())


@cache
def globals_in(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in _instructions(code) if each.opname.endswith(("_GLOBAL", "LOAD_NAME")))


@cache
def sets_outside_variables(code: CodeType) -> bool:
    return any(
        each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        or (each.opname in ("STORE_DEREF", "DELETE_DEREF") and each.argval in code.co_freevars)
        for each in _instructions(code)
    )


@cache
def handles_errors_or_matches(code: CodeType) -> bool:
    return any(each.opname.startswith(_HANDLES_OR_MATCHES) for each in _instructions(code))


@cache
def mentions_variable(code: CodeType, name: str) -> bool:
    # One instruction may name two variables.
    named = (each.argval if isinstance(each.argval, tuple) else (each.argval,) for each in _instructions(code))
    return any(name in names or "locals" in names for names in named)


@cache
def may_return_a_value(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    return any(
        each.argval is not None
        if each.opname == "RETURN_CONST"
        else each.is_jump_target or before.opname != "LOAD_CONST" or before.argval is not None
        for before, each in zip([steps[0], *steps], steps, strict=False)
        if each.opname in ("RETURN_CONST", "RETURN_VALUE")
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (instruction for each in _with_inner(code) for instruction in dis.get_instructions(each))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
