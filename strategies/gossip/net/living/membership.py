"""Turns everybody's notices into one sequence of views. It has no thread, socket or clock of its own.

The longest-standing member within reach proposes a view. Each voter promises to stand still, and says where it stands.
Once all have, the proposer announces the view, and the others install it. A member is dropped only if no path at all
leads to it, so a broken link, or one process's word, drops nobody.
"""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace

from litflock.strategies.gossip.net.living.mesh import Mesh
from litflock.strategies.gossip.net.living.notices import (
    MEMBER,
    OUT,
    OUTSIDE,
    WITNESS,
    Members,
    Notice,
    Promise,
    Proposal,
    View,
)
from litflock.strategies.gossip.net.living.quorum import Quorum, condemned, strangers

#: A member that is out of reach gets this long to dial again, and twice what that took it last time, up to the most.
GRACE_SECONDS, MOST_GRACE_SECONDS = 0.05, 0.7
_SECONDS_BETWEEN_RIVALS = 0.05


class Membership:
    """Hold the mesh's lock for every call."""

    def __init__(self, mesh: Mesh, quorum: Quorum) -> None:
        self._mesh, self.quorum, self.token = mesh, quorum, mesh.token
        #: The collectives that this process has completed, and the boundaries between steps that it has reached.
        self.done = self.boundary = 0
        self.meetings: list[int] = []
        self.is_meeting = False
        #: Those of the view in which this process has become a member.
        self.first_members: Members = {}
        #: Whom the meeting at the latest boundary has chosen to let in.
        self.joiners: Members = {}
        #: The notices of those within reach that may work with this process, and why the others may not.
        self.near: dict[str, Notice] = {self.token: mesh.own}
        self.strangers: dict[str, str] = {}
        #: Whether too few are within reach for the run to go on.
        self.lacks_quorum = False
        #: Once this process is out: why, unless it was merely out of reach.
        self.fault: str | None = None
        self.on_install: Callable[[View], None] = lambda _: None
        #: When `step` has something to do even if no notice changes.
        self.wakes_at = float("inf")
        self._lost_since: dict[str, float] = {}
        self._has_founders_since: float | None = None
        self._proposed_at = -float("inf")

    @property
    def role(self) -> str:
        return self._mesh.own.role

    @property
    def view(self) -> View:
        view = self._mesh.own.view
        assert view is not None
        return view

    @property
    def is_frozen(self) -> bool:
        """Whether a member has promised, and waits for the view."""
        return self._mesh.own.promise.ballot > self.view.ballot

    def with_role(self, role: str) -> dict[str, Notice]:
        return {token: each for token, each in self.near.items() if each.role == role}

    def applicants(self) -> dict[str, Notice]:
        """One life of each name that asks to be let in, unless a member has that name."""
        taken = set(self.view.members.values())
        asking = {token: each for token, each in self.with_role(OUTSIDE).items() if each.offer is not None}
        return _one_of_each(each for each in asking.values() if each.name not in taken and self.quorum.admits)

    def leave(self, fault: str | None = None) -> None:
        self.fault = fault
        self._mesh.announce(role=OUT, proposal=None, offer=None, may_found=False, facts=None)

    def step(self, now: float) -> None:
        self.wakes_at = float("inf")
        self._look()
        self._follow_views()
        if self.role != OUT:
            self._promise()
            self._look()
            proposal = self._lead(now) if self.role == MEMBER else self._found(now)
            self._mesh.announce(proposal=proposal)

    def _look(self) -> None:
        mesh = self._mesh
        reached = {token: mesh.notices[token] for token in mesh.paths()}
        reached = {token: each for token, each in reached.items() if each.role != OUT or token == self.token}
        self.strangers = strangers(reached, [token for token, each in reached.items() if each.role == MEMBER])
        self.near = {token: each for token, each in reached.items() if token not in self.strangers}

    # As a voter

    def _follow_views(self) -> None:
        mesh = self._mesh
        for each in (mesh.notices[token] for token in mesh.paths()):
            own, view = mesh.own, each.view
            if view is None or own.role == OUT or each.card not in own.knows:
                continue
            is_same_run = own.view is not None and view.run == own.view.run
            is_later = own.view is None or view.ballot > own.view.ballot
            if self.token in view.members:
                if view.ballot == own.promise.ballot and (is_later or own.role == OUTSIDE):
                    self._install(view)
            elif own.role == MEMBER:
                if is_later and (is_same_run or each.role == MEMBER):
                    self.leave(view.left_out.get(self.token))
            elif is_later if is_same_run else each.role == MEMBER and not self._has_members_of(own.view):
                # An outsider remembers the view, so that its vote cannot serve a group that has been dropped.
                pending = own.promise.pending if is_same_run and own.promise.ballot > view.ballot else []
                mesh.announce(view=view, promise=replace(own.promise, pending=pending))

    def _has_members_of(self, view: View | None) -> bool:
        return any(view and each.view and each.view.run == view.run for each in self.with_role(MEMBER).values())

    def _install(self, view: View) -> None:
        if self.role == OUTSIDE:
            self.done, self.boundary, self.first_members = view.done, view.admitted, view.members
        self.meetings = [each for each in view.meetings if each >= self.boundary]
        promise = Promise(ballot=view.ballot)
        self._mesh.announce(role=MEMBER, view=view, promise=promise, proposal=None, offer=None, may_found=False)
        self.on_install(view)

    def _promise(self) -> None:
        asking = [each.proposal for each in self.near.values() if each.proposal and self.token in each.proposal.voters]
        if asking:
            self._vote_for(max(asking, key=lambda each: each.ballot))

    def _vote_for(self, proposal: Proposal) -> None:
        before, names = self._mesh.own.promise, list(proposal.members.values())
        if proposal.ballot > before.ballot:
            promise = Promise(
                ballot=proposal.ballot,
                done=self.done if self.role == MEMBER else None,
                boundary=self.boundary,
                meetings=[each for each in self.meetings if each >= self.boundary],
                pending=before.pending if names in before.pending else [*before.pending, names],
            )
            self._mesh.announce(promise=promise)

    # As the proposer

    def _found(self, now: float) -> Proposal | None:
        quorum = self.quorum
        ready = _one_of_each(each for each in self.near.values() if each.may_found and each.name in quorum.nodes)
        count = quorum.count(each.name for each in ready.values())
        is_running = any(not each.missed for each in self.with_role(MEMBER).values())
        if is_running or count < quorum.least_to_start:
            self._has_founders_since = None
            return None
        self._has_founders_since = self._has_founders_since or now
        is_early = now < self._has_founders_since + quorum.straggler_seconds and count < quorum.count(quorum.nodes)
        if is_early or next(iter(ready), None) != self.token:
            return None
        proposal = self._propose({token: each.name for token, each in ready.items()}, list(ready), now)
        if not self._is_accepted(proposal):
            return proposal
        assert proposal is not None
        members, hubs = proposal.members, self._hubs(proposal.members)
        self._install(
            View(run=uuid.uuid4().hex, ballot=proposal.ballot, members=members, hubs=hubs, needed=quorum.least)
        )
        return None

    def _lead(self, now: float) -> Proposal | None:
        own = self._mesh.own
        views = (each.view for each in self.near.values() if each.view and each.view.run == self.view.run)
        base = max(views, key=lambda view: view.ballot, default=self.view)
        if self._is_within_grace(base, now):
            return own.proposal
        staying = {token: self.near[token] for token in base.members if token in self.near}
        left_out = {token: self.strangers[token] for token in base.members if token in self.strangers}
        left_out |= (guilty := condemned(staying))
        if self.token in guilty:
            self.leave(guilty[self.token])
            return None
        members = {token: base.members[token] for token in staying if token not in left_out}
        is_admitting = bool(self.joiners) and self.boundary > base.admitted
        members |= {token: name for token, name in self.joiners.items() if is_admitting and token in self.near}
        is_whole = base.members.keys() <= members.keys()
        needed = min(base.needed, self.quorum.least) if is_whole else self.quorum.least
        voters = self._voters(members, needed, base)
        self.lacks_quorum = voters is None
        leader = next((token for token in members if self.near[token].role == MEMBER), None)
        if voters is None or leader != self.token or (is_whole and not is_admitting and not self._has_cause(base)):
            return None
        proposal = self._propose(members, voters, now)
        if not self._is_accepted(proposal):
            return proposal
        assert proposal is not None
        admitted = self.boundary if is_admitting else base.admitted
        self._install(self._view_from(proposal, replace(base, admitted=admitted, needed=needed, left_out=left_out)))
        return None

    def _is_within_grace(self, base: View, now: float) -> bool:
        mesh = self._mesh
        lost = [token for token in base.members if token not in mesh.paths()]
        self._lost_since = {token: self._lost_since.get(token, now) for token in lost}
        for token, since in self._lost_since.items():
            last = mesh.notices.get(token)
            if last and last.role != OUT and token not in mesh.refused:
                end = since + min(GRACE_SECONDS + 2 * last.dialling_seconds, MOST_GRACE_SECONDS)
                self.wakes_at = min(self.wakes_at, end) if end > now else self.wakes_at
        return self.wakes_at < float("inf")

    def _voters(self, members: Members, needed: int, base: View) -> list[str] | None:
        """A new life votes in the place of its old one, which it proves to be over."""
        roles = (WITNESS, OUTSIDE) if self.quorum.admits else (WITNESS,)
        outsiders = [token for token, each in self.near.items() if each.role in roles and token not in members]
        for voters in list(members), [*members, *outsiders]:
            notices = [self.near[token] for token in voters]
            pending = [group for each in notices for group in self._pending_of(each, base)]
            if members and self.quorum.allows({n.name for n in notices}, needed, [[*base.members.values()], *pending]):
                return voters
        return None

    @staticmethod
    def _pending_of(notice: Notice, base: View) -> list[list[str]]:
        is_current = notice.view is not None and notice.view.run == base.run and notice.promise.ballot > base.ballot
        return [group for group in notice.promise.pending if group] if is_current else []

    def _has_cause(self, base: View) -> bool:
        """Whether the same members need another view."""
        notices = [self.near[token] for token in base.members]
        is_asked = any(each.wish == base.ballot or each.promise.ballot > base.ballot for each in notices)
        has_meeting = self.is_meeting or any(each > self.boundary for each in self.meetings)
        return is_asked or (base.is_trial and self.done > base.done) or (not has_meeting and bool(self.applicants()))

    def _propose(self, members: Members, voters: list[str], now: float) -> Proposal | None:
        current = self._mesh.own.proposal
        highest = max(
            max(each.promise.ballot, each.view.ballot if each.view else (0, "")) for each in self.near.values()
        )
        if current and (current.members, current.voters, current.ballot) == (members, voters, highest):
            return current
        if highest[1] != self.token and now < self._proposed_at + _SECONDS_BETWEEN_RIVALS:
            self.wakes_at = self._proposed_at + _SECONDS_BETWEEN_RIVALS
            return None
        self._proposed_at = now
        proposal = Proposal(ballot=(highest[0] + 1, self.token), members=members, voters=voters)
        self._vote_for(proposal)
        return proposal

    def _is_accepted(self, proposal: Proposal | None) -> bool:
        notices = self._mesh.notices
        return proposal is not None and all(notices[t].promise.ballot == proposal.ballot for t in proposal.voters)

    def _view_from(self, proposal: Proposal, base: View) -> View:
        """A collective needs every member's part, so no member is more than one behind another."""
        notices = {token: self._mesh.notices[token] for token in proposal.members}
        promises = {token: each.promise for token, each in notices.items() if each.promise.done is not None}
        holder = max(promises, key=lambda token: promises[token].done or 0)
        done, boundaries = promises[holder].done or 0, [each.boundary for each in promises.values()]
        meetings = {at for each in promises.values() for at in each.meetings if at >= min(boundaries)}
        disputes = [
            (token, accused)
            for token, each in notices.items()
            for accused, (count, _) in each.complaints.items()
            if count == base.ballot[0] and accused in notices
        ]
        judges = [token for token in notices if all(token not in pair for pair in disputes)] if disputes else []
        return replace(
            base,
            ballot=proposal.ballot,
            members=proposal.members,
            hubs=judges[:1] or self._hubs(proposal.members),
            is_trial=bool(judges),
            done=done,
            holder=holder,
            behind=[token for token, each in promises.items() if each.done != done],
            meetings=sorted({*meetings, max(boundaries) + 1}),
        )

    def _hubs(self, members: Members) -> list[str]:
        """Those that listen, with the best linked first. One that few can reach is of no use."""
        links = {token: len(members.keys() & self.near[token].links.values()) for token in members}
        listening = [token for token in members if self.near[token].listens] or list(members)[:1]
        most = max(links[token] for token in listening)
        return sorted((token for token in listening if 2 * links[token] >= most), key=lambda token: -links[token])


def _one_of_each(notices: Iterable[Notice]) -> dict[str, Notice]:
    by_name = {each.name: each for each in sorted(notices, key=lambda each: (each.order, each.name, each.token))}
    return {each.token: each for each in by_name.values()}
