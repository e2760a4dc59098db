"""Named entries, with a helpful error for a wrong name."""

import difflib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from litflock.common.errors import UsageError

Entry = TypeVar("Entry")


class Registry(Mapping[str, Entry]):
    """A mapping from names to entries. Look-ups ignore case and read `_` as `-`."""

    def __init__(
        self, kind: str, entries: Mapping[str, Entry] | None = None, *, aliases: Mapping[str, str] | None = None
    ) -> None:
        self.kind = kind
        self._entries = dict(entries or {})
        self._names = {_fold(name): name for name in self._entries}
        self._names.update({_fold(alias): name for alias, name in (aliases or {}).items()})

    def register(self, name: str, entry: Entry) -> Entry:
        if name in self:
            raise UsageError(f"There is already a {self.kind} named {name!r}. Choose another name.")
        self._entries[name] = entry
        self._names[_fold(name)] = name
        return entry

    def canonical(self, name: str) -> str:
        """The registered spelling of `name`."""
        if name not in self:
            close = difflib.get_close_matches(_fold(str(name)), self._names, n=1)
            guess = f" Did you mean {self._names[close[0]]!r}?" if close else ""
            raise UsageError(f"Unknown {self.kind} {name!r}.{guess} Choose from: {', '.join(self._entries)}.")
        return self._names[_fold(name)]

    def __getitem__(self, name: str) -> Entry:
        return self._entries[self.canonical(name)]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and _fold(name) in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def import_object(path: str, kind: str) -> Any:
    """Import a user's own class or function from `package.module.Name` or `package.module:Name`."""
    module, _, name = path.replace(":", ".").rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(
            f"Cannot import the {kind} {path!r}: {error}. Write it as module.Name, with the module on PYTHONPATH."
        ) from None


def _fold(name: str) -> str:
    return name.strip().lower().replace("_", "-")
