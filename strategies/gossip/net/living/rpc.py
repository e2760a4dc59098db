"""gRPC as litflock uses it: calls of plain bytes, with mutual TLS between the cards of a roster."""

import ipaddress
import os
import socket
import stat
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

# gRPC reads both as it loads. With its support for forks, a DataLoader's workers may crash.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

from litflock.common.errors import UsageError
from litflock.strategies.gossip.net.living.frames import MOST_FRAME_BYTES
from litflock.strategies.gossip.net.roster.cards import TLS_NAME, Card
from litflock.strategies.gossip.net.roster.folder import Roster

SERVICE = "litflock.Site"
RpcError = grpc.RpcError
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_LONGEST_DIAL_SECONDS = 20.0

#: The ports at which this process listens, and those that it has dialled.
_ports: dict[str, set[int]] = {"own": set(), "far": set()}


class Listener:
    """With a roster, only its cards get past the handshake.

    Args:
        calls: By name, the functions that get a stream of bytes, the caller's card and gRPC's context.
    """

    def __init__(self, address: str, roster: Roster | None, silence: float, calls: dict[str, Any]) -> None:
        self._roster = roster
        #: The handshakes that were begun, and the calls that came of them.
        self.counts: Counter[str] = Counter()
        handlers = {name: grpc.stream_stream_rpc_method_handler(self._guarded(call)) for name, call in calls.items()}
        handler = grpc.method_handlers_generic_handler(SERVICE, handlers)
        self._server = grpc.server(_DaemonThreads(), [handler], options=[*_options(silence), ("grpc.so_reuseport", 0)])
        try:
            if roster is None:
                self.port = self._server.add_insecure_port(address)
            else:
                credentials = grpc.dynamic_ssl_server_credentials(self._trusted(), self._on_handshake, True)
                self.port = self._server.add_secure_port(address, credentials)
        except RuntimeError:
            raise UsageError(
                f"Cannot listen at {address}. Another program has that port, or the address is not this machine's."
            ) from None
        self._shown = roster and roster.cards
        _ports["own"].add(self.port)
        self._server.start()

    def close(self) -> None:
        self._server.stop(0).wait()
        _ports["own"].discard(self.port)

    def _trusted(self) -> Any:
        assert self._roster is not None
        key, cards = self._roster.key, [self._roster.key.card, *self._roster.cards.values()]
        return grpc.ssl_server_certificate_configuration([(key.pem, key.card.pem)], b"".join({c.pem for c in cards}))

    def _on_handshake(self) -> Any:
        assert self._roster is not None
        self.counts["handshakes"] += 1
        before, self._shown = self._shown, self._roster.cards
        return None if before == self._shown else self._trusted()

    def _guarded(self, call: Any) -> Any:
        def guarded(requests: Any, context: Any) -> Any:
            card = None
            if self._roster is not None:
                # A connection outlasts a card's removal, so each call is checked too.
                card = self._roster.card_with(next(iter(context.auth_context().get("x509_pem_cert", [])), b""))
                if card is None:
                    context.abort(grpc.StatusCode.UNAUTHENTICATED, "not in the roster")
            self.counts["calls"] += 1
            return call(requests, card, context)

        return guarded


def dial(address: str, roster: Roster | None, card: Card | None, silence: float) -> Any:
    """A connection of its own, which trusts only this card. Between sites it goes through `https_proxy`, if set."""
    # Each attempt is a new channel, so that no earlier failure makes gRPC hold it back.
    options = [*_options(silence), ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
    options.append(("grpc.min_reconnect_backoff_ms", int(1000 * min(max(silence, 2), _LONGEST_DIAL_SECONDS))))
    _ports["far"].add(int(address.rpartition(":")[2]))
    if roster is None or card is None:
        return grpc.insecure_channel(f"dns:///{address}", [*options, ("grpc.enable_http_proxy", 0)])
    if proxy := _proxy():
        with suppress(ValueError):
            _ports["far"].add(urlsplit(proxy).port or 443)
    credentials = grpc.ssl_channel_credentials(card.pem, roster.key.pem, roster.key.card.pem)
    return grpc.secure_channel(
        f"dns:///{address}", credentials, [*options, ("grpc.ssl_target_name_override", TLS_NAME)]
    )


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def place_to_listen(address: str) -> str:
    """The port of an address on all of this machine's networks, unless it is meant for this machine alone."""
    return address if _is_loopback(address) else f"[::]:{address.rpartition(':')[2]}"


def explained(error: Any, address: str, name: str, own_name: str) -> str:
    """Why a call to this site has failed, and what its administrator can do."""
    details = (error.details() or "").lower()
    causes = {
        ("proxy",): "the HTTP proxy did not connect to it. Check https_proxy, or name the host in no_proxy",
        ("connection refused",): f"nothing listens at {address}. It has not started, or the port is closed",
        ("dns", "resolv", "lookup"): f"the name in {address} is unknown. Check the address on its card",
        ("certificate_verify_failed", "peer name"): (
            f"the site at {address} has another certificate than the card of {name}, or one that has expired. "
            "Get its current card"
        ),
        ("wrong_version_number", "http/1"): f"another program than litflock listens at {address}",
        ("timed out", "timeout", "deadline", "unreachable", "no route"): (
            f"nothing answers at {address}. A firewall may be in the way"
        ),
        ("alert", "socket closed", "reset by peer", "broken pipe", "not in the roster", "end of tcp stream"): (
            f"it hangs up. Its roster probably lacks the current card of {own_name}"
        ),
    }
    known = (text for signs, text in causes.items() if any(sign in details for sign in signs))
    return next(known, f"the call to {address} failed with {error.code().name}")


def _proxy() -> str | None:
    return next(filter(None, map(os.getenv, _PROXY_VARIABLES)), None)


def _options(silence: float) -> list[tuple[str, Any]]:
    """Pings keep a NAT's entry alive and find a frozen peer, even while Python is busy."""
    between, answer = int(1000 * silence / 3), int(1000 * silence * 2 / 3)
    return [
        ("grpc.keepalive_time_ms", between),
        ("grpc.keepalive_timeout_ms", answer),
        ("grpc.http2.ping_timeout_ms", answer),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 0),
        ("grpc.http2.max_ping_strikes", 0),
        # Above the frames' own limit, since gRPC would end the link and not tell a listener why.
        ("grpc.max_receive_message_length", 8 * MOST_FRAME_BYTES),
    ]


class _DaemonThreads(ThreadPoolExecutor):
    """Python would wait at its exit for a pool's threads, and a link's thread lasts as long as the link."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        threading.Thread(target=lambda: future.set_result(function(*args, **kwargs)), daemon=True).start()
        return future


def _let_go_of_sockets() -> None:
    """In a forked child, such as a DataLoader's worker. It would keep the port and the links of a killed parent."""
    for name in os.listdir("/dev/fd") if any(_ports.values()) else ():  # noqa: PTH208
        with suppress(OSError, IndexError):
            if stat.S_ISSOCK(os.fstat(descriptor := int(name)).st_mode) and _is_ours(descriptor):
                nothing = os.open(os.devnull, os.O_RDWR)
                os.dup2(nothing, descriptor)
                os.close(nothing)


def _is_ours(descriptor: int) -> bool:
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        return copy.getsockname()[1] in _ports["own"] or copy.getpeername()[1] in _ports["far"]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_of_sockets)
