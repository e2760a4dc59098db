"""Measures sites of a roster on loopback, or puts them through seeded faults."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from litflock.config.parser import command_parser
from litflock.scripts.benchmarks.sites import chaos, speed
from litflock.scripts.benchmarks.sites.processes import preload

_ROUNDS_IN_A_RUN = 10


def run_chaos(folder: Path, seeds: range, silence: float) -> bool:
    tally, failed = Counter[str](), 0
    for first in range(0, len(seeds), _ROUNDS_IN_A_RUN):
        place = folder / str(first)
        happened, faults = chaos.chaos_run(seeds[first : first + _ROUNDS_IN_A_RUN], place, silence)
        print(f"The run ends: {'; '.join(faults) or 'fine'}", flush=True)
        for log in sorted(place.glob("*/log.txt")) if faults else ():
            print(f"--- {log.parent.name}\n{log.read_text()[-3000:]}")
        tally.update(happened)
        failed += bool(faults)
    print(f"{failed} runs failed, in {len(seeds)} rounds. " + ", ".join(f"{n} x {k}" for k, n in sorted(tally.items())))
    return not failed


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark sites", __doc__)
    parser.add_argument("part", choices=["step", "growth", "pauses", "memory", "chaos"])
    parser.add_argument("--steps", type=int, default=10, help="Timed steps in each run.")
    parser.add_argument("--batch_size", type=int, default=32, help="Of each site, for step.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sites", type=int, nargs="+", default=[4, 8, 16, 32], help="For growth.")
    parser.add_argument("--bytes", type=int, default=10**9, help="For memory.")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--silence", type=float, default=2.0, help="Seconds until a silent link counts as broken.")
    config = parser.parse_args(argv)
    preload()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if config.part == "step":
            speed.against_ddp(folder, config.steps, config.batch_size, config.repeats)
        elif config.part == "growth":
            speed.growth(folder, config.sites, config.steps)
        elif config.part == "pauses":
            speed.pauses(folder, config.repeats)
        elif config.part == "memory":
            speed.memory(folder, config.bytes)
        elif not run_chaos(folder, range(config.first_seed, config.first_seed + config.rounds), config.silence):
            sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
