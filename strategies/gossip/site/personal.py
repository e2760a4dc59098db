"""Which tensors stay at their site: the layers of FedPer (Arivazhagan et al., 2019) and FedBN (Li et al., 2021)."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from litflock.common.errors import UsageError
from litflock.strategies.gossip.site.entries import entries_of

Pattern = str | type[nn.Module]


@dataclass(frozen=True)
class Personal:
    #: The user's: names of modules or tensors, globs of those, and classes of modules.
    patterns: tuple[Pattern, ...] = ()
    #: Further tensors, by their exact names: those of a checkpoint, and buffers that the sites have set differently.
    names: frozenset[str] = frozenset()
    #: Whether all processes were started on one machine, which then stands for every site and may gather them.
    is_one_machine: bool = False

    @classmethod
    def of(cls, given: Any) -> "Personal":
        is_several = isinstance(given, Iterable) and not isinstance(given, str | nn.Module)
        patterns = tuple(given if is_several else [] if given is None else [given])
        for each in patterns:
            if not ((isinstance(each, str) and each) or (isinstance(each, type) and issubclass(each, nn.Module))):
                found = f"a {type(each).__name__}" if isinstance(each, nn.Module) else repr(each)
                raise UsageError(
                    f"personal takes names such as 'net.2', globs and classes such as nn.BatchNorm2d, not {found}."
                )
        return cls(patterns)

    def with_names(self, names: Iterable[str]) -> "Personal":
        return replace(self, names=self.names | frozenset(names))

    def check(self, module: nn.Module) -> None:
        for pattern in self.patterns:
            if not any(_matches(pattern, module)):
                known = list(dict.fromkeys(each for entry in entries_of(module, "") for each in _prefixes(entry.name)))
                name = pattern if isinstance(pattern, str) else pattern.__name__
                close = [each for each in known if each.endswith(f".{name}")] or get_close_matches(name, known)
                raise UsageError(
                    f"personal names {name!r}, which matches no parameter or buffer of the module. "
                    f"It has, for example, {', '.join(map(repr, (close or known)[:4]))}."
                )

    def names_in(self, roots: Mapping[str, nn.Module]) -> set[str]:
        """The module is the root with no prefix. The others may hold copies of it, as for an average of its weights."""
        names = {*self.names, *(name for pattern in self.patterns for name in _matches(pattern, roots[""]))}
        endings = tuple(f".{name}" for name in names)
        others = (
            entry.name for prefix, root in roots.items() if prefix and names for entry in entries_of(root, prefix)
        )
        return names | {name for name in others if name.endswith(endings)}


def _matches(pattern: Pattern, module: nn.Module) -> Iterator[str]:
    if isinstance(pattern, str):
        for entry in entries_of(module, ""):
            # `torch.compile` puts a part of its own into the names.
            prefixes = (*_prefixes(entry.name), *_prefixes(entry.name.replace("_orig_mod.", "")))
            if any(fnmatchcase(each, pattern) for each in prefixes):
                yield entry.name
    else:
        for name, layer in module.named_modules(remove_duplicate=False):
            if isinstance(layer, pattern):
                yield from (entry.name for entry in entries_of(layer, f"{name}." if name else ""))


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]
