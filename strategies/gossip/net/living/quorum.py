"""Who may start a run or go on with one, and who may be in one together."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from litflock.strategies.gossip.net.living.notices import Notice


@dataclass(kw_only=True)
class Quorum:
    #: The nodes of each host or site, by name.
    nodes: dict[str, int]
    #: How many nodes a run needs to go on, and to start.
    least: int
    least_to_start: int
    #: How long enough founders wait for the rest.
    straggler_seconds: float = 0.0
    #: Whether others are let in once the run has started.
    admits: bool = True
    #: Names that have a vote and no nodes.
    witnesses: list[str] = field(default_factory=list)
    #: Once training is over, no two groups can come to different models, so any may go on.
    is_waived: bool = False

    def count(self, names: Iterable[str]) -> int:
        return sum(self.nodes.get(name, 0) for name in set(names))

    def allows(self, voters: Collection[str], needed: int, groups: Iterable[Sequence[str]]) -> bool:
        """Whether these names may go on, where each of `groups` may be the latest view.

        Two sets that both hold most of all nodes overlap. Where fewer will do, the voters must instead be most of each
        group, or half of it with its first member (dynamic voting: Jajodia and Mutchler, 1990).
        """
        if self.is_waived:
            return True
        if self.count(voters) < needed:
            return False
        return 2 * needed > self.count(self.nodes) or all(self._carries(voters, group) for group in groups)

    def _carries(self, voters: Collection[str], group: Sequence[str]) -> bool:
        electors = [*group, *self.witnesses]
        return 2 * sum(name in voters for name in electors) + (electors[0] in voters) > len(electors)


def strangers(notices: Mapping[str, Notice], members: Collection[str]) -> dict[str, str]:
    """Who must stay out, and why, so that the rest all hold each other's cards.

    Outsiders give way first, then whoever has the most conflicts, and then whoever's card is missing.
    """
    knows, found = {token: set(each.knows) for token, each in notices.items()}, dict[str, str]()
    pairs = [(one, other) for one in notices for other, each in notices.items() if each.card not in knows[one]]
    while pairs := [pair for pair in pairs if found.keys().isdisjoint(pair)]:
        conflicts = Counter(token for pair in {frozenset(pair) for pair in pairs} for token in pair)
        unlisted = Counter(other for _, other in pairs)
        worst = max(conflicts, key=lambda t: (t not in members, conflicts[t], unlisted[t], notices[t].name, t))
        one, other = next(pair for pair in pairs if worst in pair)
        found[worst] = f"the roster of {notices[one].name} lacks the card of {notices[other].name}"
    return found


def condemned(members: Mapping[str, Notice]) -> dict[str, str]:
    """The members that two others have complained about, or the only other one, each with what it sent."""
    found: dict[str, str] = {}
    for token in reversed(list(members)):
        judges = [each for other, each in members.items() if other != token and other not in found]
        reasons = [each.complaints[token][1] for each in judges if token in each.complaints]
        if reasons and len(reasons) >= min(2, len(judges)):
            found[token] = f"it sent a message that was refused, since {reasons[0]}"
    return found
