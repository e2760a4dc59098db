"""One life of a process in a run: the thread that keeps its membership up, and the waits of the thread that trains."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from litflock.strategies.gossip.errors import LeftBehindError, PeerError
from litflock.strategies.gossip.net.living.mail import Label, Mail, Message
from litflock.strategies.gossip.net.living.membership import Membership
from litflock.strategies.gossip.net.living.mesh import Mesh
from litflock.strategies.gossip.net.living.notices import MEMBER, OUT, OUTSIDE, Members, Notice
from litflock.strategies.gossip.net.living.quorum import Quorum

#: A process whose links stay silent for this long is out of reach, unless the strategy's `timeout` is shorter.
LONGEST_SILENCE_SECONDS = 30.0
_TICK_SECONDS, _FAREWELL_SECONDS = 0.1, 0.2
#: When a wait is first spoken of, and how often after that.
_NOTABLE_SECONDS, _REMINDER_SECONDS = 5.0, 60.0

log = logging.getLogger("litflock")


class MissedTheEndError(PeerError):
    """The run finished while this process was away."""


class Member:
    """Args:
    timeout: Seconds to wait for a process that is within reach, and at the start.
    patience: Seconds to wait while too few are within reach.
    """

    def __init__(self, own: Notice, quorum: Quorum, timeout: float, patience: float) -> None:
        self.mesh = Mesh(own)
        self.mail = Mail(self.mesh)
        self.membership = Membership(self.mesh, quorum)
        self.token, self.name, self.changed = own.token, own.name, self.mesh.changed
        self.timeout, self.patience = timeout, patience
        self.silence = min(timeout, LONGEST_SILENCE_SECONDS)
        #: What the founders have agreed on, as plain values.
        self.facts: dict[str, Any] = {}
        #: How this process and another are called in a sentence, what is counted, and why a name cannot be reached.
        self.title, self.unit = own.name, "sites"
        self.describe: Callable[[str], str] = str
        self.why_unreached: Callable[[str], str | None] = lambda _: None
        #: Called in the thread at each tick, with the lock held, and once at the end without it.
        self.chores: list[Callable[[], None]] = []
        self.on_close: Callable[[], None] = lambda: None
        #: Whether the process has been told to end. Lightning would look at that only after the step.
        self.is_told_to_end: Callable[[], bool] = lambda: False
        self.is_closed = False
        #: Whether the process has stood still for so long that the others may have gone on without it.
        self.has_slept = False
        #: Whether something other than a notice says that the last run finished without this process.
        self.has_missed_the_end = False
        self._ticked = self._busy_since = self._saw_members = time.monotonic()
        self._is_waiting = False
        self._crash: BaseException | None = None
        self._said: set[tuple[str, str]] = set()
        self.mesh.on_malformed = self._on_malformed
        threading.Thread(target=self._run, name="litflock-membership", daemon=True).start()

    # Getting in

    def start(self, seconds: float) -> bool:
        """Found a run with the others, or find one under way. Returns whether this process is a member."""
        membership, started = self.membership, time.monotonic()
        self.mesh.announce(may_found=True)

        def is_decided() -> bool:
            if membership.role == MEMBER:
                return True
            others = [each for each in membership.near.values() if each.token != self.token]
            has_missed = (self.has_missed_the_end and not others) or any(self.name in each.missed for each in others)
            # The others may be about to start the next run.
            if has_missed and time.monotonic() - started > self.silence:
                raise MissedTheEndError(f"{self.title} has nothing to do, because the run finished while it was away.")
            running = [each for each in others if each.role == MEMBER and each.view and not each.missed]
            return bool(running) and not any(each.view and self.token in each.view.members for each in running)

        with self.changed:
            self._wait_outside(is_decided, self._why_not_started, seconds)
            self.mesh.announce(may_found=False)
            return membership.role == MEMBER

    def fact(self, name: str) -> Any:
        """For an outsider: what the members have agreed on under this name, once they have."""

        def has_come() -> bool:
            self._check_running()
            for each in self.membership.with_role(MEMBER).values():
                self.facts = each.facts or self.facts
            return name in self.facts

        with self.changed:
            self._wait_outside(has_come, lambda: "the others to finish their set-up", self.timeout)
            return self.facts[name]

    def object_to(self, difference: str) -> None:
        """Tell the members why this process cannot join."""
        self.mesh.announce(objection="".join(each if each.isprintable() else "?" for each in difference))

    def apply(self, offer: dict[str, Any], seconds: float) -> None:
        """Wait until the members have let this process in."""
        membership, started = self.membership, time.monotonic()
        self.mesh.announce(offer=offer)

        def is_in() -> bool:
            if membership.role == MEMBER:
                return True
            self._check_running()
            is_taken = any(each.name == self.name for each in membership.with_role(MEMBER).values())
            if is_taken and time.monotonic() - started > 2 * self.silence:
                raise PeerError(f"{self.title} is running already. Start each only once, with a name of its own.")
            return False

        self._wait_outside(is_in, lambda: self._objection() or "the others to let it in after a step", seconds)

    # As a member

    def wait(self, is_done: Callable[[], Any]) -> None:
        """Until `is_done()`, which is called with the lock held. Raises once this process is out of the run."""
        with self.changed:
            self.check_in()
            if is_done():
                return
            started = spoken = time.monotonic()
            short_since, self._is_waiting = None, True
            try:
                while True:
                    self.changed.wait(_TICK_SECONDS)
                    self.check_in()
                    if is_done():
                        return
                    now, lack = time.monotonic(), self._lack()
                    if (lack or self.mesh.own.waiting) and self.is_told_to_end():
                        raise PeerError(f"{self.title} was told to end while it waited for the others.")
                    if lack is None:
                        started, short_since = started if short_since is None else now, None
                        self._watch_delay(now - started)
                    elif short_since is None:
                        short_since, spoken, first_lack = now, now - _REMINDER_SECONDS + 1, lack
                    elif now - short_since > self.patience:
                        raise PeerError(f"{self.title} ends, because {first_lack}.")
                    is_first = spoken == started and now - started > 2 * _NOTABLE_SECONDS
                    if (is_first or now - spoken > _REMINDER_SECONDS) and (
                        not lack or self.patience > _NOTABLE_SECONDS
                    ):
                        spoken = now
                        log.warning(f"{self.title} waits, because {lack}." if lack else self._whom_it_waits_for())
            finally:
                self._is_waiting, self._busy_since = False, time.monotonic()
                self.mesh.announce(waiting=0)

    def check_in(self) -> None:
        self._busy_since = time.monotonic()
        if self._crash is not None:
            raise self._crash
        if self.is_closed:
            raise PeerError(f"{self.title} has left the run.")
        if self.membership.role == OUT:
            if fault := self.membership.fault:
                raise PeerError(f"{self.title} is left out of the run, because {fault}.")
            raise LeftBehindError(
                f"{self.title} ends, because the others lost touch with it and went on. Start it again to rejoin."
            )

    def is_gone(self, token: str) -> bool:
        return token not in self.membership.view.members

    def send(self, token: str, label: Label, note: Any, buffers: list[Any], tag: str) -> None:
        with self.changed:
            if not self.is_gone(token):
                self.mail.send(token, label, note, buffers, tag)

    def receive(self, token: str, label: Label) -> Message | None:
        """None if the sender is dropped first."""
        with self.changed:
            self.wait(lambda: (token, label) in self.mail.inbox or self.is_gone(token))
            return self.mail.inbox.pop((token, label), None)

    def complain(self, token: str, reason: str) -> None:
        """Name a member that has sent something wrong. It is dropped once another does so too."""
        with self.changed:
            own, sender = self.mesh.own, self.mesh.notices.get(token)
            self._say(token, f"{self.title} refuses a message from {sender.name if sender else token}, since {reason}.")
            if own.role == MEMBER:
                view, shown = self.membership.view, "".join(filter(str.isprintable, reason[:200]))
                kept = {each: text for each, text in own.complaints.items() if each in view.members}
                self.mesh.announce(complaints={**kept, token: (view.ballot[0], shown)}, wish=view.ballot)

    def renew(self) -> None:
        """Have the members agree on a new view, which shows that this process is one of them, and sets a meeting."""
        membership = self.membership
        with self.changed:
            self.wait(lambda: not membership.is_frozen)
            asked = membership.view.ballot
            self.mesh.announce(wish=asked)
            self.wait(lambda: membership.view.ballot > asked)
            self.has_slept = False

    def confirm(self) -> None:
        """Raise a `PeerError` if the others have gone on without this process. It asks them only after a freeze."""
        with self.changed:
            self.check_in()
            if self.has_slept or time.monotonic() - self._ticked > self.silence / 2:
                self.renew()

    def reach_boundary(self) -> bool:
        """Call it between the same steps on every member. Returns whether all of them meet here."""
        membership = self.membership
        with self.changed:
            self.wait(lambda: not membership.is_frozen and self._lack() is None)
            membership.boundary += 1
            membership.is_meeting = membership.boundary in membership.meetings
            return membership.is_meeting

    def applicants(self) -> list[list[Any]]:
        """The token, the name and the offer of each that asks to be let in."""
        with self.changed:
            return [[token, each.name, each.offer] for token, each in self.membership.applicants().items()]

    def end_meeting(self, joiners: Members) -> None:
        """Every member calls it with the same. From here on, the joiners take part in collectives."""
        membership = self.membership
        with self.changed:
            membership.joiners = joiners
            self.mesh.has_news.set()
            self.wait(lambda: not joiners or membership.view.admitted == membership.boundary)
            membership.joiners, membership.is_meeting = {}, False

    def why_gone(self, token: str) -> str:
        """To follow the name of a former member."""
        with self.changed:
            last = self.mesh.notices.get(token)
            if fault := self.membership.view.left_out.get(token):
                return f"was left out: {fault}"
            if last and token in self.mesh.refused:
                return "was left out for a malformed message"
            if last and last.name not in self.membership.quorum.nodes:
                return "is not in the roster any more"
            return (last and last.farewell) or "died or cannot be reached"

    # Leaving

    def settle(self, has_finished: bool = False) -> None:
        """Wait until all members have the last result, so that this process may end at any time from now on."""
        membership = self.membership
        with self.changed:
            if membership.role != MEMBER or self.is_closed:
                return
            if has_finished:
                away = membership.quorum.nodes.keys() - membership.view.members.values()
                self.mesh.announce(missed=[*sorted(away), ""], farewell="has finished")
            self.mesh.announce(awaits=membership.done)

            def have_all() -> bool:
                others = (each for token, each in membership.near.items() if token in membership.view.members)
                return all(each.has_done >= membership.done for each in others)

            self.changed.wait_for(have_all, self.silence)

    def begin_again(self) -> None:
        """Another run of the same members follows, to which what they agreed on before does not apply."""
        with self.changed:
            self.facts, self.membership.is_meeting = {}, False

    def close(self, farewell: str | None = None) -> None:
        with self.changed:
            if self.is_closed:
                return
            self.mesh.announce(farewell=farewell or self.mesh.own.farewell)
            self.membership.leave(self.membership.fault)
            self.mesh.spread_news()
            has_links, self.is_closed = bool(self.mesh.links), True
        time.sleep(_FAREWELL_SECONDS * has_links)
        self.on_close()

    # What a wait says

    def _wait_outside(self, is_done: Callable[[], bool], awaited: Callable[[], str], seconds: float) -> None:
        started = time.monotonic()
        spoken, said = started - _REMINDER_SECONDS + 2, ""
        with self.changed:
            while self.check_in() or not is_done():  # type: ignore[func-returns-value]
                now = time.monotonic()
                if now - started > seconds:
                    raise PeerError(
                        f"{self.title} ends after {seconds:g} seconds of waiting for {awaited()}. To wait longer, "
                        "raise `timeout`."
                    )
                if now - spoken > (_NOTABLE_SECONDS if said not in ("", awaited()) else _REMINDER_SECONDS):
                    spoken, said = now, awaited()
                    log.warning(f"{self.title} waits for {said}.")
                self.changed.wait(_TICK_SECONDS)

    def _check_running(self) -> None:
        members = self.membership.with_role(MEMBER).values()
        if any(each.missed for each in members):
            raise MissedTheEndError(f"{self.title} has nothing to do, because the run finished while it was away.")
        if members or self._objection():
            self._saw_members = time.monotonic()
        elif time.monotonic() - self._saw_members > min(self.silence, _NOTABLE_SECONDS):
            raise LeftBehindError(f"{self.title} cannot join, because the job is not training any more.")

    def _objection(self) -> str | None:
        reason = self.membership.strangers.get(self.token)
        return reason and f"the rosters to agree, since {reason}"

    def _why_not_started(self) -> str:
        quorum, here = self.membership.quorum, {each.name for each in self.membership.near.values()}
        missing, count = self._listed(name for name in quorum.nodes if name not in here), quorum.count(here)
        state = f"{count} of {quorum.count(quorum.nodes)} {self.unit} are here, and {quorum.least_to_start} can start"
        return self._objection() or (f"{missing}. {state}" if missing else "the others to start")

    def _lack(self) -> str | None:
        """Why the run may not go on. Outsiders that vote may end a step, but only applicants count for the next."""
        membership, quorum = self.membership, self.membership.quorum
        view = membership.view
        here = {name for token, name in view.members.items() if token in membership.near}
        here |= {each.name for each in membership.applicants().values()}
        is_short = quorum.count(view.members.values()) < view.needed and quorum.count(here) < view.needed
        if quorum.is_waived or not (membership.lacks_quorum or is_short):
            return None
        if reason := membership.strangers.get(self.token):
            return reason
        lost = self._listed(name for name in quorum.nodes if name not in here)
        count, total = quorum.count(here), quorum.count(quorum.nodes)
        needed = "all are needed" if quorum.least >= total else f"min_nodes is {quorum.least}"
        needed = needed if count < quorum.least else "the others may be going on, as they were no fewer"
        return f"{lost} died or cannot be reached. That leaves {count} of {total} {self.unit}, and {needed}"

    def _watch_delay(self, seconds: float) -> None:
        self.mesh.announce(waiting=2 if seconds > self.timeout else int(seconds > _NOTABLE_SECONDS))
        if seconds > 2 * self.timeout + LONGEST_SILENCE_SECONDS:
            raise PeerError(f"{self.title} ends after waiting {seconds:.0f} seconds. On a slow link, raise `timeout`.")

    def _whom_it_waits_for(self) -> str:
        near, members = self.membership.near, self.membership.view.members
        busy = self._listed(name for token, name in members.items() if token not in near or not near[token].waiting)
        return f"{self.title} waits for {busy or 'a message that is under way'}."

    def _listed(self, names: Iterable[str]) -> str:
        reasons = {name: self.why_unreached(name) for name in names}
        return " and ".join(self.describe(name) + (f" ({why})" if why else "") for name, why in reasons.items())

    def _say(self, token: str, sentence: str) -> None:
        if (token, sentence) not in self._said:
            self._said.add((token, sentence))
            log.warning(sentence)

    # In other threads

    def _on_malformed(self, token: str, name: str, reason: str) -> None:
        self._say(token, f"{self.title} refuses a message from {name}, since {reason}.")
        if token in self.mesh.notices:
            self.complain(token, reason)

    def _run(self) -> None:
        mesh, membership = self.mesh, self.membership
        try:
            while not self.is_closed:
                has_news = mesh.has_news.wait(max(0, min(_TICK_SECONDS, membership.wakes_at - time.monotonic())))
                with self.changed:
                    mesh.has_news.clear()
                    now = time.monotonic()
                    self.has_slept |= now - self._ticked > self.silence / 2
                    if is_tick := now - self._ticked >= _TICK_SECONDS:
                        self._ticked = now
                        for chore in self.chores:
                            chore()
                    if has_news or now >= membership.wakes_at or mesh.own.may_found or (mesh.own.view and is_tick):
                        membership.step(now)
                    if membership.role == MEMBER:
                        self._serve_others(now)
                    self.mail.tend(mesh.own.view.members if mesh.own.view else (), is_tick)
                    mesh.spread_news()
                    if has_news:
                        self.changed.notify_all()
        except Exception as error:
            self._crash = error

    def _serve_others(self, now: float) -> None:
        membership = self.membership
        members, outsiders = membership.with_role(MEMBER), membership.with_role(OUTSIDE)
        awaited = max((each.awaits for each in members.values()), default=0)
        first = next((token for token in membership.view.members if token in members), None)
        self.mesh.announce(
            has_done=min(awaited, membership.done),
            facts=dict(self.facts) if outsiders and first == self.token else None,
        )
        for token in self.mesh.paths():
            if objection := self.mesh.notices[token].objection:
                self._say(token, f"{self.title} goes on without {self.mesh.notices[token].name}. {objection}")
            elif token in membership.strangers and token not in membership.view.members:
                name, reason = self.mesh.notices[token].name, membership.strangers[token]
                self._say(token, f"{name} cannot take part, since {reason}.")
        # Only a process itself can tell that it has stalled, so that no other's word drops it.
        is_awaited = any(each.waiting == 2 for each in members.values())
        if is_awaited and not self._is_waiting and now - self._busy_since > self.timeout:
            self.mesh.announce(farewell=f"made no progress for {self.timeout:g} seconds")
            membership.leave()
