"""What becomes of each of a model's tensors. A layout never changes, but a site can take another between two steps."""

from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from operator import is_not
from typing import Literal

from torch import Tensor, nn

from litflock.strategies.gossip.site.entries import Entry, entries_of
from litflock.strategies.gossip.site.personal import Personal

#: An exchanged parameter is trained, and is a run of columns in the rule's rows. A frozen one is neither. An averaged
#: buffer is each node's own, and part of the average model. A personal tensor never leaves its site.
Role = Literal["exchanged", "frozen", "averaged", "personal"]


class Layout:
    """Each tensor goes by its first name, and they are in the module's order.

    Args:
        roots: The networks, by the prefix of their tensors' names.
        trained: The parameters that an optimizer steps.
        personal: Chooses personal tensors, beside the buffers that no `state_dict` has.
    """

    def __init__(
        self, roots: Mapping[str, nn.Module], trained: Iterable[Tensor] = (), personal: Personal | None = None
    ) -> None:
        by_id: dict[int, Entry] = {}
        #: Every name of a tensor, to its first name. They differ for tied weights.
        self.aliases: dict[str, str] = {}
        for prefix, root in roots.items():
            for entry in entries_of(root, prefix):
                self.aliases[entry.name] = by_id.setdefault(id(entry.tensor), entry).name
        self.entries = {entry.name: entry for entry in by_id.values()}
        chosen = {self.aliases.get(name) for name in personal.names_in(roots)} if personal else set()
        #: The personal tensors that are part of a site's model, and so of its checkpoints.
        self.personal_model = {name: entry.tensor for name, entry in self.entries.items() if name in chosen}
        self.personal_parameters = {n: each for n, each in self.personal_model.items() if self.entries[n].is_parameter}
        trained_ids = set(map(id, trained))
        self._roles = {
            name: "personal" if name in chosen else _role_of(entry, trained_ids) for name, entry in self.entries.items()
        }
        self.exchanged = {name: self.entries[name].tensor for name in self._names("exchanged")}
        self.frozen = {name: self.entries[name].tensor for name in self._names("frozen")}
        self.buffers = [name for name in self._names("averaged", "personal") if name not in self.personal_parameters]
        self.personal = set(self._names("personal"))
        self.sizes = [tensor.numel() for tensor in self.exchanged.values()]
        #: The first column of each exchanged parameter.
        self.starts: dict[Tensor, int] = dict(zip(self.exchanged.values(), accumulate([0, *self.sizes]), strict=False))

    @property
    def personal_aliases(self) -> set[str]:
        """Every name under which a `state_dict` may hold a personal tensor."""
        return {name for name, first in self.aliases.items() if first in self.personal_model}

    def is_personal(self, norm: nn.Module) -> bool:
        """Whether a BatchNorm layer takes its statistics from its own site alone."""
        own = getattr(norm, "weight", None) if getattr(norm, "running_mean", None) is None else norm.running_mean
        return any(own is each for each in self.personal_model.values())

    def _names(self, *roles: Role) -> list[str]:
        return [name for name, role in self._roles.items() if role in roles]


class Links:
    """Which parameters and layers the layers hold, as of now. Pruning and quantization put others in their places."""

    def __init__(self, roots: Iterable[nn.Module], registry: Literal["_parameters", "_modules"]) -> None:
        tables = (vars(layer).get(registry) for root in roots for layer in root.modules())
        places = [(table, key) for table in tables if isinstance(table, dict) for key in table]
        self._tables, self._keys = [table for table, _ in places], [key for _, key in places]
        self.accept()

    def accept(self) -> None:
        self._held = list(map(dict.get, self._tables, self._keys))

    def have_changed(self) -> bool:
        return any(map(is_not, map(dict.get, self._tables, self._keys), self._held))

    def are_all_there(self) -> bool:
        return all(map(dict.__contains__, self._tables, self._keys))


def _role_of(entry: Entry, trained_ids: Collection[int]) -> Role:
    if id(entry.tensor) in trained_ids:
        return "exchanged"
    if entry.is_parameter:
        return "frozen"
    # A buffer that no `state_dict` has is no part of the model, and may be a memory bank.
    return "personal" if entry.key in entry.owner._non_persistent_buffers_set else "averaged"
