"""What each process says of itself to all others. The membership follows from these notices alone."""

from dataclasses import dataclass, field
from typing import Any

from litflock.common.messages import MalformedMessageError

#: A count, and the token of the process that chose it. A later view has a higher one.
Ballot = tuple[int, str]
#: The name of each member by its token, which is new in each life. Who has been in the run longest comes first.
Members = dict[str, str]

#: Not in a run yet; in one; dropped from it, which is final for a token; and `litflock store`, which only votes.
OUTSIDE, MEMBER, OUT, WITNESS = "outside", "member", "out", "witness"
NO_BALLOT: Ballot = (0, "")


@dataclass(frozen=True, kw_only=True)
class View:
    """Who takes part in collectives. None completes in a view unless all its members have installed it."""

    run: str
    ballot: Ballot
    members: Members
    #: The members that add up sums. Small collectives go through the first.
    hubs: list[str]
    #: How many collectives the foremost member has completed. The holder sends the last result to those behind.
    done: int = 0
    holder: str = ""
    behind: list[str] = field(default_factory=list)
    #: The boundaries between steps at which all members meet, to change the graph and to let others in.
    meetings: list[int] = field(default_factory=list)
    #: The latest boundary at which others were let in.
    admitted: int = 0
    #: The nodes without which the run must not go on.
    needed: int = 0
    #: Whether it serves to get a second opinion on a member that was complained about.
    is_trial: bool = False
    #: Why some are no members any more, unless they were merely out of reach.
    left_out: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        holders = [self.holder] if self.behind else []
        if not self.hubs or not self.members.keys() >= {*self.hubs, *self.behind, *holders}:
            raise MalformedMessageError("its view gives work to a process that is no member")


@dataclass(frozen=True, kw_only=True)
class Proposal:
    ballot: Ballot
    members: Members
    #: The members, and the outsiders without whom they would be too few.
    voters: list[str]


@dataclass(frozen=True, kw_only=True)
class Promise:
    """A voter stands still from its promise until it has a view with that ballot or a higher one."""

    ballot: Ballot = NO_BALLOT
    #: Where it stands. An outsider has done None.
    done: int | None = None
    boundary: int = 0
    meetings: list[int] = field(default_factory=list)
    #: The names in each proposal that it has voted for since its view. Any of them may have become a view.
    pending: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Notice:
    token: str
    name: str
    #: Founders are sorted by this, and then by name.
    order: int = 0
    listens: bool = False
    #: Where a host listens. A site's address is on its card.
    address: str | None = None
    #: The fingerprints of its card and of those in its roster. Hosts have none.
    card: str = ""
    knows: list[str] = field(default_factory=lambda: [""])
    #: The token at the other end of each of its links, and the seconds that its latest took to set up.
    links: dict[str, str] = field(default_factory=dict)
    dialling_seconds: float = 0.0

    role: str = OUTSIDE
    view: View | None = None
    proposal: Proposal | None = None
    promise: Promise = field(default_factory=Promise)
    #: It asks for a view after the one with this ballot.
    wish: Ballot = NO_BALLOT
    #: By token, the ballot under which that member sent something wrong, and what it was.
    complaints: dict[str, tuple[int, str]] = field(default_factory=dict)
    #: 1 once it has waited for a while, and 2 once that is longer than the time limit.
    waiting: int = 0

    #: An outsider's: whether it would start a run, what it brings to one, and why it cannot join.
    may_found: bool = False
    offer: dict[str, Any] | None = None
    objection: str | None = None
    #: The first member's, while there are outsiders: what the founders have agreed on.
    facts: dict[str, Any] | None = None

    #: It waits until all have completed so many collectives, and has itself completed at least so many.
    awaits: int = 0
    has_done: int = 0
    #: Once a run has finished, the names of those that were away.
    missed: list[str] = field(default_factory=list)
    farewell: str | None = None

    def __post_init__(self) -> None:
        texts = [self.name, self.objection, self.farewell, *(text for _, text in self.complaints.values())]
        texts += [*self.view.members.values(), *self.view.left_out.values()] if self.view else []
        if not all(text.isprintable() for text in texts if text):
            raise MalformedMessageError("its text has control characters")
