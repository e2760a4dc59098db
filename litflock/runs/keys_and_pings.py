"""`litflock keygen` and `litflock ping`."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import MISSING, dataclass
from typing import Any

from litflock import __version__
from litflock.common.errors import UsageError
from litflock.config.fields import Config, flag
from litflock.outputs.terminal import quoted

_RETRY_SECONDS, _DIAL_SECONDS = 0.5, 5.0


@dataclass(frozen=True, kw_only=True)
class KeygenConfig(Config):
    """Make a site's key, which stays here, and its card, which goes into every site's roster."""

    name: str = flag(MISSING, "What the other sites will call this one.", operand=True)
    address: str | None = flag(None, "HOST:PORT at which the others reach it. Without one, it only dials out.")
    out: str = flag(".", "The folder for NAME.key and NAME.card.")
    days: int = flag(730, "For how long the card is valid.", low=1, high=36500)


@dataclass(frozen=True, kw_only=True)
class PingConfig(Config):
    """Show which sites of a roster answer and how fast the links are, or else why not."""

    roster: str = flag(MISSING, "The folder of all sites' cards.")
    key: str = flag(MISSING, "This site's key.")
    listen: str | None = flag(None, "HOST:PORT at which to listen, where that is not the card's port.")
    wait: float = flag(20.0, "Seconds to go on trying, and to answer the others' pings.", low=0)


def keygen(config: KeygenConfig) -> None:
    from litflock.strategies.gossip.net.roster.cards import read_card, write_site

    key, card = write_site(config.name, config.address, config.out, config.days)
    print(f"Wrote {quoted(key)}. It is secret, and never leaves this machine.")
    print(f"Wrote {quoted(card)}. Put it into the roster folder of every site, this one too.")
    print(f"The card's fingerprint is {read_card(card).fingerprint}.")


def ping(config: PingConfig) -> bool:
    """Returns whether every site that listens has answered. A site answers while it trains, and while it pings."""
    from litflock.strategies.gossip.net.living.ping import Answer, ping
    from litflock.strategies.gossip.net.roster.folder import Roster

    roster, deadline = Roster(config.roster, config.key), time.monotonic() + config.wait
    others = [card for card in roster.cards.values() if card.name != roster.name]
    answers: dict[str, Answer | str] = {}
    with ExitStack() as stack:
        callers = _answering(roster, config.listen, stack)
        while True:
            for card in others:
                if card.address and not isinstance(answers.get(card.name), Answer):
                    answers[card.name] = ping(roster, card, _DIAL_SECONDS)
            have_called = callers is None or all(card.name in callers for card in others)
            if (
                have_called and not any(isinstance(each, str) for each in answers.values())
            ) or time.monotonic() > deadline:
                break
            time.sleep(_RETRY_SECONDS)
    print(f"This is {roster.name}, with the fingerprint {roster.own.fingerprint}.")
    for card in others:
        print(f"{card.name} ({card.fingerprint}): {_verdict(answers.get(card.name), card.name, callers)}.")
    for name, reason in roster.invalid.items():
        print(f"{name}: {reason}.")
    return not roster.invalid and all(
        isinstance(each, Answer) and each.version == __version__ for each in answers.values()
    )


def _answering(roster: Any, listen: str | None, stack: ExitStack) -> set[str] | None:
    """The names of those that have finished a ping of this site. None if it does not listen."""
    from litflock.strategies.gossip.net.living import rpc
    from litflock.strategies.gossip.net.living.ping import answer_ping
    from litflock.strategies.gossip.net.living.sites import stranger_watch
    from litflock.strategies.gossip.net.roster.cards import checked_address

    if not roster.own.address:
        if listen:
            raise UsageError(f"--listen has no use, as the card of {roster.name} has no address.")
        return None
    callers: set[str] = set()

    def answer(requests: Iterator[bytes], card: Any, context: Any) -> Iterator[bytes]:
        context.add_callback(lambda: callers.add(card.name))
        return answer_ping(requests)

    place = checked_address(listen, "--listen") if listen else rpc.place_to_listen(roster.own.address)
    try:
        listener = rpc.Listener(place, roster, 30.0, {"Ping": answer})
    except UsageError as error:
        print(f"{error} If this site is training, that run answers the others.")
        return None
    print(f"Listening on port {listener.port}.", flush=True)
    stack.callback(listener.close)
    look = stranger_watch(roster, listener)
    stack.callback(lambda: [look(), look()])
    return callers


def _verdict(answer: Any, name: str, callers: set[str] | None) -> str:
    if answer is None:
        called = "" if callers is None else ", and has called here" if name in callers else ", and has not called here"
        return f"only dials out{called}"
    if isinstance(answer, str):
        return f"no answer, because {answer}"
    up, down = (f"{8 * each / 1e6:,.1f}" for each in (answer.bytes_per_second_up, answer.bytes_per_second_down))
    line = f"answers in {1000 * answer.round_trip_seconds:.1f} ms, with {up} Mbit/s up and {down} Mbit/s down"
    other = f", but has litflock {answer.version}, and this is {__version__}. Install the same at both"
    return line + other * (answer.version != __version__)
