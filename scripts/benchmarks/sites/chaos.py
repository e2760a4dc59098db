"""Five sites suffer seeded faults, and must then all finish with one model."""

import os
import random
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from litflock.scripts.benchmarks.sites import job
from litflock.scripts.benchmarks.sites.processes import Sites

NAMES = ("arendal", "bergen", "oslo", "stavanger", "tromso")
FAULTS = ("one-way cut", "half-sent message", "split", "freeze", "kill")
_PACE_SECONDS, _DEADLINE_SECONDS = 0.15, 120


class _Hangs(Exception):
    pass


def chaos_round(
    seed: int, folder: Path, silence: float = 2.0, options: dict[str, Any] | None = None
) -> tuple[list[str], list[str]]:
    return chaos_run([seed], folder, silence, options)


def chaos_run(
    seeds: Sequence[int], folder: Path, silence: float = 2.0, options: dict[str, Any] | None = None
) -> tuple[list[str], list[str]]:
    """One run with a round for each seed: two faults, after which all five must train together with equal weights.

    Returns what happened, and what went wrong.

    Args:
        silence: The seconds after which a link counts as broken.
        options: The strategy's. The rule must keep all sites' weights equal.
    """
    listeners, happened = random.Random(seeds[0]).sample(NAMES, (1, 2, 5, 3)[seeds[0] // len(seeds) % 4]), []
    with closing(Sites(folder, NAMES, listeners, relayed=True)) as sites:

        def start(name: str) -> None:
            sites.start(name, job.train, _PACE_SECONDS, silence, options or {})

        try:
            for name in NAMES:
                start(name)
            _await_all(sites)
            for seed in seeds:
                dice = random.Random(seed)
                for kind in (kinds := [FAULTS[seed % len(FAULTS)], dice.choice(FAULTS)]):
                    happened.append(kind)
                    repair = _strike(kind, sites, dice, start)
                    # Some outages are short enough to go unnoticed, and the second may come before all are back.
                    time.sleep(dice.choice([0.2, 1.5, 1.5]) * silence)
                    repair()
                    time.sleep(dice.random() / 2)
                _await_all(sites)
                print(f"round {seed} with {len(listeners)} listening: {', '.join(kinds)}: all are back", flush=True)
            (folder / dice.choice(NAMES) / "stop").touch()
            _until(lambda: all(each.exitcode is not None for each in sites.processes.values()))
        except _Hangs:
            return happened, ["a site hangs or has failed, or the weights stay unequal"]
        return happened, _faults_of(sites)


def _strike(kind: str, sites: Sites, dice: random.Random, start: Callable[[str], None]) -> Callable[[], object]:
    """Returns the call that repairs the damage."""
    victims = dice.sample(NAMES, dice.choice([1, 2]))
    # Each way in which bytes leave a victim, and each in which they cross to or from the victims.
    outward = [(relay, way) for ends, relay in sites.relays.items() for way in (0, 1) if ends[way] in victims]
    across = [(r, way) for (a, b), r in sites.relays.items() for way in (0, 1) if (a in victims) != (b in victims)]
    if kind == "kill":
        for name in victims:
            sites.processes[name].kill()
            sites.processes[name].join()
        return lambda: [start(name) for name in victims]  # type: ignore[func-returns-value]
    if kind == "freeze":
        for name in victims:
            os.kill(sites.processes[name].pid, signal.SIGSTOP)
        return lambda: [os.kill(sites.processes[name].pid, signal.SIGCONT) for name in victims]  # type: ignore[func-returns-value]
    cut = across if kind == "split" else dice.sample(outward, dice.randint(1, len(outward)))
    for relay, way in cut:
        if kind == "half-sent message":
            relay.resets_after[way] = dice.randrange(1, 300_000)
        else:
            relay.is_cut[way] = True

    def repair() -> None:
        for relay, way in cut:
            relay.is_cut[way], relay.resets_after[way] = False, None

    return repair


def _await_all(sites: Sites) -> None:
    """Until all five have taken two steps together, with equal checksums."""
    since = time.monotonic()

    def are_together() -> bool:
        if any(each.exitcode is not None for each in sites.processes.values()):
            raise _Hangs
        latest = [job.steps_of(sites.root / name)[-4:] for name in NAMES]
        marks = [{(s.number, s.checksum) for s in steps if s.time > since and s.present == 5} for steps in latest]
        return len(set.intersection(*marks)) >= 2

    _until(are_together)


def _until(holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while not holds():
        if time.monotonic() > deadline:
            raise _Hangs
        time.sleep(0.1)


def _faults_of(sites: Sites) -> list[str]:
    results = [sites.result_of(name) for name in NAMES]
    if None in results:
        return ["a site has failed"]
    faults = [] if len({(each["steps"], each["checksum"]) for each in results}) == 1 else ["the checksums differ"]
    if any(each["scores"]["sites/unequal_checksums"] for each in results):
        faults.append("the sites have had to correct their weights")
    checksums = defaultdict(set)
    for step in (step for name in NAMES for step in job.steps_of(sites.root / name)):
        checksums[step.number].add(step.checksum)
    # A site that is cut off may still apply the one sum that it had, while the others do that sum again without it.
    if any(len(checksums[number]) > 1 and len(checksums[number + 1]) > 1 for number in list(checksums)):
        faults.append("two halves have both gone on")
    return faults
