"""The API reference, from the public names' signatures and docstrings. Run this module to print `docs/api.md`."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

#: Each section's pages, and its modules with the names that it lists; None for all of `__all__`.
SECTIONS: dict[str, tuple[str, dict[str, list[str] | None]]] = {
    "Strategies": (
        "gossip modules hosts energy burst",
        {
            "strategies": [
                "GossipStrategy",
                "BalancedDDPStrategy",
                "BurstParallelStrategy",
                "FaultSchedule",
                "check",
                "shared",
                "DivergedError",
                "PeerError",
            ]
        },
    ),
    "Update rules": ("auto algorithms federated", {"strategies.gossip.algorithms": None}),
    "Time to accuracy": ("federated", {"strategies.gossip.transport.link_model": ["LinkModel", "Traffic"]}),
    "Graphs": ("graphs", {"strategies.gossip.graphs": None}),
    "Burst plans": ("burst", {"strategies.burst": ["profile_network", "make_plan", "Link", "Profile", "Plan"]}),
    "Callbacks": ("energy latency burst", {"callbacks": None}),
    "Models": ("models", {"lit_models": None, "lit_models.networks": ["build_network"]}),
    "Data": (
        "data partitions latency",
        {"datamodules": None, "datamodules.partitioners": None, "datamodules.arrivals": None},
    ),
    "Whole runs": ("train", {"runs": None}),
}
#: Classes that users implement or are handed, and whose methods are listed too.
WITH_METHODS = ("GossipStrategy", "Algorithm", "Links", "Topology", "Plan", "Profile")
_INTRODUCTION = """# API reference

The names on this page are public. So are the commands and their flags, and whatever a page of this manual imports.
They keep working in later releases, or `CHANGELOG.md` gives the upgrade step. Everything else may
change.

`help()` on a name gives its arguments and an example, and `litflock COMMAND --help` lists every flag. Bad input
raises `litflock.common.errors.UsageError`, or a subclass of it. `python -m litflock.scripts.api_reference` prints
this page."""


def reference() -> str:
    parts = [_INTRODUCTION]
    listed = set()
    for title, (pages, modules) in SECTIONS.items():
        parts.append(f"## {title}\n\nSee " + ", ".join(f"[{page}]({page}.md)" for page in pages.split()) + ".")
        for path, names in modules.items():
            module = importlib.import_module(f"litflock.{path}")
            members = {name: getattr(module, name) for name in names or module.__all__ if name not in listed}
            listed |= set(members)
            lines = [line for name, member in members.items() for line in _entries(name, member)]
            parts.append("\n".join([f"From `litflock.{path}`:\n", *lines]))
    return "\n\n".join(parts) + "\n"


def _entries(name: str, member: Any) -> Iterator[str]:
    if not callable(member):
        yield f"- `{name}`: The registry of {', '.join(member)}."
        return
    yield f"- {_describe(name, member)}"
    for key, value in vars(member).items() if name in WITH_METHODS else ():
        function = getattr(value, "fget", None) or getattr(value, "__func__", None) or getattr(value, "func", value)
        is_own = not key.startswith("_") and not any(hasattr(base, key) for base in member.__bases__)
        if is_own and inspect.isfunction(function) and function.__doc__:
            is_called = function is value or isinstance(value, classmethod)
            yield f"  - {_describe(key, function, is_called)}"


def _describe(name: str, member: Any, is_called: bool = True) -> str:
    summary = " ".join((inspect.getdoc(member) or "").split("\n\n")[0].split())
    # A last sentence that ends in a colon leads into formulas.
    summary = re.sub(r"(?<=\.) [^.]*:$", "", summary)
    is_error = isinstance(member, type) and issubclass(member, Exception)
    is_built = is_called and not (is_error or getattr(member, "_is_protocol", False))
    return f"`{name}{_signature(member) if is_built else ''}`" + (f": {summary}" if summary else "")


def _signature(member: Any) -> inspect.Signature:
    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        is_opaque = "<" in repr(parameter.default) and parameter.default is not parameter.empty
        return parameter.replace(annotation=parameter.empty, default=... if is_opaque else parameter.default)

    parameters = inspect.signature(member).parameters.values()
    return inspect.Signature([plain(each) for each in parameters if each.name not in ("self", "cls")])


if __name__ == "__main__":
    print(reference(), end="")
