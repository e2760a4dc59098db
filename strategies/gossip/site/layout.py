"""What becomes of each of a model's tensors. A layout never changes, but a site can take another between two steps."""

from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate
from typing import Literal

from torch import Tensor, nn

from litflock.strategies.gossip.site.entries import Entry, entries_of

#: An exchanged parameter is trained, and is a run of columns in the rule's rows. A frozen one is neither. An averaged
#: buffer is each node's own, and part of the average model. A personal tensor never leaves its process.
Role = Literal["exchanged", "frozen", "averaged", "personal"]


class Layout:
    """Each tensor goes by its first name, and they are in the module's order.

    Args:
        roots: The networks, by the prefix of their tensors' names.
        trained: The parameters that an optimizer steps.
    """

    def __init__(self, roots: Mapping[str, nn.Module], trained: Iterable[Tensor] = ()) -> None:
        by_id: dict[int, Entry] = {}
        #: Every name of a tensor, to its first name. They differ for tied weights.
        self.aliases: dict[str, str] = {}
        for prefix, root in roots.items():
            for entry in entries_of(root, prefix):
                self.aliases[entry.name] = by_id.setdefault(id(entry.tensor), entry).name
        self.entries = {entry.name: entry for entry in by_id.values()}
        trained_ids = set(map(id, trained))
        self._roles = {name: _role_of(entry, trained_ids) for name, entry in self.entries.items()}
        self.exchanged = {name: self.entries[name].tensor for name in self._names("exchanged")}
        self.frozen = {name: self.entries[name].tensor for name in self._names("frozen")}
        self.buffers = self._names("averaged", "personal")
        self.personal = set(self._names("personal"))
        self.sizes = [tensor.numel() for tensor in self.exchanged.values()]
        #: The first column of each exchanged parameter.
        self.starts: dict[Tensor, int] = dict(zip(self.exchanged.values(), accumulate([0, *self.sizes]), strict=False))

    def _names(self, *roles: Role) -> list[str]:
        return [name for name, role in self._roles.items() if role in roles]


def _role_of(entry: Entry, trained_ids: Collection[int]) -> Role:
    if id(entry.tensor) in trained_ids:
        return "exchanged"
    if entry.is_parameter:
        return "frozen"
    # A buffer that no `state_dict` has is no part of the model, and may be a memory bank.
    return "personal" if entry.key in entry.owner._non_persistent_buffers_set else "averaged"
