"""The sites of a roster. Each holds one node, and the cards say who listens where."""

import atexit
import os
import time
import uuid
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from litflock.common.errors import UsageError
from litflock.strategies.gossip.graphs.topology import ROSTER, Periodic, Topology
from litflock.strategies.gossip.graphs.weights import metropolis_hastings
from litflock.strategies.gossip.net.channel import Channel, Tag
from litflock.strategies.gossip.net.living.checks import is_part_of_a_sum
from litflock.strategies.gossip.net.living.end import LivingEnd, Standing
from litflock.strategies.gossip.net.living.line import Line
from litflock.strategies.gossip.net.living.member import Member, log
from litflock.strategies.gossip.net.living.notices import MEMBER, Notice
from litflock.strategies.gossip.net.living.quorum import Quorum
from litflock.strategies.gossip.net.living.speaker import speaking_for
from litflock.strategies.gossip.net.roster.folder import Roster
from litflock.strategies.gossip.options import SiteOptions

#: Enough sites wait this long for the rest, so that sites which start together also take their first step together.
STRAGGLER_SECONDS = 10.0
_ROSTER_SECONDS, _STRANGER_SECONDS = 0.5, 60.0
_SEATS = "sites"

#: By process and key.
_sites: dict[tuple[int, str], Standing] = {}


class SiteEnd(LivingEnd):
    """A site keeps its node's number for the run. The founders go by their names, and a new card gets the next.

    Args:
        inside: The channel between the site's own processes, which all hold its node.
        admits: Whether the run goes on without some sites, and lets others in.
        trains: Whether the run is a `fit`. An evaluation after one is among those that have finished it.
    """

    def __init__(self, options: SiteOptions, admits: bool, timeout: timedelta, inside: Channel, trains: bool) -> None:
        roster = Roster(options.roster, options.key)
        key = os.getpid(), roster.own.fingerprint
        #: Whether this process's last run has ended early.
        self.has_dropped_out = key in _sites and _sites[key].is_closed
        if trains and key in _sites:
            # Each fit is founded anew, so that it waits for those that the last one has lost.
            _leave(_sites[key], os.getpid())
        if key not in _sites or _sites[key].is_closed:
            line = speaking_for(inside, lambda: open_line(roster, options, admits, timeout.total_seconds()))
            try:
                _sites[key] = Standing.on(line)
            except BaseException:
                line.close()
                raise
            atexit.register(_leave, _sites[key], os.getpid())
        # The line has followed the folder, and may have let in a card that has been taken out again since.
        own = dict.fromkeys(_sites[key].switched_to.values(), False) | _seats_of(roster)
        own = inside.broadcast("setup", own)
        self.name, self.inside, self.replicas = roster.name, inside, inside.size
        super().__init__(_sites[key], list(own), list(own).index(self.name), np.arange(len(own)), inside.device)
        self.listens = own[self.name]
        self.agree(_SEATS, own, lambda all_seats: dict(sorted(_merged(all_seats).items())))
        self.take_seats()

    def take_seats(self, offers: Mapping[str, Any] | None = None) -> None:
        """Number the sites as agreed, with those that are about to be let in. One that is still outside is last."""
        if offers:
            self.record(
                _SEATS, self.standing.facts[_SEATS] | {name: bool(each["listens"]) for name, each in offers.items()}
            )
        #: By name, in the order of the nodes: whether the site listens.
        self.seats: dict[str, bool] = self.standing.facts[_SEATS]
        self.seats = self.seats if self.name in self.seats else {**self.seats, self.name: self.listens}
        self.names, self.size, self.ranks = list(self.seats), len(self.seats), np.arange(len(self.seats))
        self.rank = self.names.index(self.name)

    def graph(self) -> Topology:
        return graph_of(self.seats)

    def stamp(self) -> list[Any] | None:
        return self._line.stamp() if self.is_admitted else None

    def allow(self, largest_message: int) -> None:
        self._line.allow(largest_message)

    def finish_training(self) -> None:
        self.standing.has_trained = True
        self._line.waive_quorum()

    @override
    def close(self) -> None:
        self._line.settle(self.standing.has_trained)

    # A site says what its first process says, but the parts of a small sum are added up inside it.

    @override
    def all_gather(self, tag: Tag, value: Any) -> list[Any]:
        if self.replicas > 1 and tag == "exchange" and is_part_of_a_sum(value):
            heard = self.inside.all_gather(tag, value)
            topic = min(each for each, _ in heard)
            parts = [part for each, part in heard if each == topic and part is not None]
            return super().all_gather(tag, (topic, torch.stack(parts).sum(0) if parts else None))
        return super().all_gather(tag, self.inside.broadcast(tag, value))

    @override
    def broadcast(self, tag: Tag, value: Any, source: int | None = None) -> Any:
        return super().broadcast(tag, self.inside.broadcast(tag, value), source)

    @override
    def copy_from_first(self, tag: Tag, tensor: Tensor) -> Tensor:
        return self.inside.copy_from_first(tag, super().copy_from_first(tag, tensor))

    @property
    @override
    def title(self) -> str:
        return f"Site {self.name}"

    @override
    def _headcount(self) -> str:
        return f"{len(self.present)} site{'s' * (len(self.present) > 1)}"

    @override
    def _describe(self, rank: int, host: str = "") -> str:
        return self.names[rank]


def graph_of(seats: Mapping[str, bool]) -> Topology:
    """Two sites are linked if one of them listens."""
    listens = list(seats.values())
    edges = [(one, other) for one, other in nx.complete_graph(len(listens)).edges if listens[one] or listens[other]]
    return Periodic(ROSTER, [metropolis_hastings(edges, len(listens))])


def roster_graph(options: SiteOptions) -> Topology:
    """As this site's folder has it. It also refuses a roster or a key that is of no use."""
    roster = Roster(options.roster, options.key)
    if len(roster.cards) < 2:
        raise UsageError(
            f"The roster {roster.folder} has no valid card but this site's. Put the others' cards into it."
        )
    if (options.min_nodes or 1) > len(roster.cards):
        raise UsageError(f"min_nodes is {options.min_nodes}, but the roster has only {len(roster.cards)} valid cards.")
    if options.listen and not roster.own.address:
        raise UsageError(f"listen has no use, as the card of {roster.name} has no address at which the others call.")
    return graph_of(_seats_of(roster))


def open_line(roster: Roster, options: SiteOptions, admits: bool, timeout: float) -> Line:
    """Listen, dial, and follow the roster's folder from now on."""
    from litflock.strategies.gossip.net.living.rpc import place_to_listen
    from litflock.strategies.gossip.net.living.wire import Target, Wire

    address = roster.own.address
    own = Notice(token=uuid.uuid4().hex[:12], name=roster.name, card=roster.own.fingerprint, listens=bool(address))
    quorum = Quorum(nodes={}, least=1, least_to_start=1, straggler_seconds=min(STRAGGLER_SECONDS, timeout / 2))
    quorum.admits = admits
    member = Member(own, quorum, timeout, timeout if admits else 2.0)
    wire = Wire(member.mesh, member.silence, roster)
    member.title, member.on_close = f"Site {roster.name}", wire.close
    member.why_unreached = wire.problems.get

    def follow_roster() -> None:
        cards = roster.cards
        quorum.nodes = dict.fromkeys(cards, 1)
        quorum.least = quorum.least_to_start = (options.min_nodes or len(cards) // 2 + 1) if admits else len(cards)
        member.mesh.announce(knows=[card.fingerprint for card in cards.values()])
        others = [card for name, card in cards.items() if card.address and name != roster.name]
        wire.aim_at({c.name: Target(str(c.address), c, bool(address) and c.name < roster.name) for c in others})
        member.mesh.has_news.set()

    def refuse_other_versions() -> None:
        partners = {name for name, card in roster.cards.items() if name != roster.name and (address or card.address)}
        if partners and partners <= wire.other_versions and member.membership.role != MEMBER:
            name = min(partners)
            raise UsageError(f"Site {roster.name} cannot work with {name}, because {wire.problems[name]}.")

    try:
        with member.changed:
            follow_roster()
            member.chores += [_every(_ROSTER_SECONDS, lambda: follow_roster() if roster.refresh() else None)]
            member.chores += [_every(2 * _ROSTER_SECONDS, refuse_other_versions)]
        if address:
            wire.listen(options.listen or place_to_listen(address))
            member.chores.append(_every(2.0, stranger_watch(roster, wire.listener)))
    except BaseException:
        member.close()
        raise
    return Line(member, timeout)


def stranger_watch(roster: Roster, listener: Any) -> Callable[[], None]:
    """TLS tells a listener nothing of a caller that it turns away, so this counts the handshakes with no call."""
    begun, told, spoken = 0, 0, -_STRANGER_SECONDS

    def look() -> None:
        nonlocal begun, told, spoken
        failed, begun = begun - listener.counts["calls"], listener.counts["handshakes"]
        if failed > told and time.monotonic() - spoken > _STRANGER_SECONDS:
            log.warning(
                f"Site {roster.name} has turned away {failed - told} calls at the TLS handshake. The caller's card is "
                f"not in {roster.folder} or has expired, or the caller has an outdated card of {roster.name}."
            )
            told, spoken = failed, time.monotonic()

    return look


def _every(seconds: float, chore: Callable[[], Any]) -> Callable[[], None]:
    due = time.monotonic() + seconds

    def now_and_then() -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + seconds
            chore()

    return now_and_then


def _seats_of(roster: Roster) -> dict[str, bool]:
    return {name: bool(card.address) for name, card in roster.cards.items()}


def _merged(all_seats: list[dict[str, bool]]) -> dict[str, bool]:
    return {name: listens for seats in reversed(all_seats) for name, listens in seats.items()}


def _leave(standing: Standing, process: int) -> None:
    if process == os.getpid() and not standing.is_closed:
        standing.line.settle(standing.has_trained)
        standing.line.close()
        standing.is_closed = True
