"""Each site is a process with a folder of its own, which holds site.key and a copy of the roster."""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from litflock.scripts.benchmarks.hosts import free_port
from litflock.scripts.benchmarks.sites.relays import Relay
from litflock.scripts.benchmarks.timing import keep_to_one_thread
from litflock.strategies.gossip.net.roster.cards import Card, read_card, write_site

# The sites are forked from a server that has imported torch, and has no thread or socket of the caller's.
CONTEXT = multiprocessing.get_context("forkserver")


def preload() -> None:
    CONTEXT.set_forkserver_preload(["torch._dynamo", "litflock.lit_models", "litflock.strategies", __name__])


class Sites:
    """With `relayed`, each site's cards name relays of its own, so that any one link can be made to fail."""

    def __init__(self, root: Path, names: Sequence[str], listeners: Sequence[str], relayed: bool = False) -> None:
        self.root, self._is_relayed = root, relayed
        self.cards: dict[str, Card] = {}
        self.processes: dict[str, Any] = {}
        #: By the caller and the listener.
        self.relays: dict[tuple[str, str], Relay] = {}
        for name in names:
            self.add(name, listens=name in listeners)

    def add(self, name: str, listens: bool = False) -> None:
        """Make the site, and put its card into every roster."""
        key, card = write_site(name, f"127.0.0.1:{free_port()}" if listens else None, self.root / name)
        key.rename(key.with_name("site.key"))
        (self.root / name / "roster").mkdir()
        self.cards[name] = read_card(card)
        for other in self.cards:
            self._hand(name, other)
            self._hand(other, name)

    def remove(self, name: str) -> None:
        del self.cards[name]
        for other in self.cards:
            (self.root / other / "roster" / f"{name}.card").unlink()

    def start(self, name: str, work: Callable[..., Any], *args: Any) -> None:
        """`work(name, *args)` in the site's folder. What it returns is its result."""
        (self.root / name / "result.json").unlink(missing_ok=True)
        self.processes[name] = CONTEXT.Process(target=_run, args=(self.root / name, work, args))
        self.processes[name].start()

    def run(self, work: Callable[..., Any], *args: Any) -> list[Any]:
        """The results of all sites."""
        for name in self.cards:
            self.start(name, work, *args)
        for name in self.cards:
            self.processes[name].join()
            if self.processes[name].exitcode:
                raise RuntimeError(f"The site {name} has failed:\n{self.log_of(name)}")
        return [self.result_of(name) for name in self.cards]

    def result_of(self, name: str) -> Any:
        file = self.root / name / "result.json"
        return json.loads(file.read_text()) if file.exists() else None

    def log_of(self, name: str) -> str:
        file = self.root / name / "log.txt"
        return file.read_text() if file.exists() else ""

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.join()
        for relay in self.relays.values():
            relay.close()

    def _hand(self, name: str, to: str) -> None:
        card = self.cards[name]
        if card.address and self._is_relayed and name != to:
            self.relays[to, name] = relay = Relay(int(card.address.rpartition(":")[2]))
            card = replace(card, address=f"127.0.0.1:{relay.port}")
        (self.root / to / "roster" / f"{name}.card").write_text(card.text())


def _run(folder: Path, work: Callable[..., Any], args: Sequence[Any]) -> None:
    os.chdir(folder)
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    keep_to_one_thread()
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
    Path("result.json").write_text(json.dumps(work(folder.name, *args)))
