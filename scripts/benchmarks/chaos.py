"""Kills, stops, restarts and cuts off hosts at random moments, and checks what must hold. Needs root and iproute2."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from litflock.common.checkpoints import load_checkpoint
from litflock.config.parser import command_parser
from litflock.scripts.benchmarks.failing_hosts import HOSTS, PHASES, STEPS_PER_EPOCH, Job, Mishap
from litflock.scripts.benchmarks.hosts import INTERFACE, Host, hosts

#: "shared" is `auto` with no graph.
RULES = ("auto", "shared", "relay", "dsgd", "diloco")
EPOCHS, DEADLINE_SECONDS = 6, 150


def chaos_round(seed: int, network: Sequence[Host], folder: Path, timeout: float) -> tuple[list[str], list[str]]:
    """Returns what happened, and what went wrong."""
    dice = random.Random(seed)
    rule, has_own_store = dice.choice(RULES), dice.random() < 0.5
    strategy: dict[str, Any] = {"algorithm": "auto"} if rule == "shared" else {"algorithm": rule, "graph": "ring"}
    strategy |= {"timeout": timeout, "final_rounds": 6, "min_nodes": 1, "seed": seed}
    if rule != "shared":
        strategy |= {"local_steps": 5} if rule == "diloco" else {"max_staleness": dice.choice([0, 0, 2])}
    job = Job(folder, strategy, EPOCHS, network=network, has_own_store=has_own_store)
    # Two victims in the same phase and step fail at once.
    phase, step = PHASES[seed % len(PHASES)], dice.randrange(5, (EPOCHS - 1) * STEPS_PER_EPOCH)
    victims = dice.sample(range(not has_own_store, HOSTS), dice.choice([1, 1, 2]))
    mishaps = {rank: Mishap(dice.choice(["kill", "stop", "cut"]), phase, step, dice.random() / 200) for rank in victims}
    second_lives: dict[int, Mishap] = {}
    if phase == "join":
        second_lives = {rank: Mishap(each.action, phase, 0, dice.random() / 5) for rank, each in mishaps.items()}
        mishaps = dict.fromkeys(victims, Mishap("kill", "step", step // 3))
    with closing(job):
        for rank in range(HOSTS):
            job.start(rank, mishaps.get(rank))
        has_ended = _supervise(job, dice, timeout, second_lives)
    happened = [f"{each.action} in {phase}" for each in (second_lives or mishaps).values()]
    return happened, _faults_of(job) if has_ended else ["a process hangs"]


def _supervise(job: Job, dice: random.Random, timeout: float, second_lives: dict[int, Mishap]) -> bool:
    """Wake, reconnect and restart the hosts as an operator would. False if some do not end in time."""
    deadline, repairs = time.monotonic() + DEADLINE_SECONDS, dict[Path, float]()
    while time.monotonic() < deadline:
        for sign in [*job.folder.glob("steps*.stop"), *job.folder.glob("steps*.cut")]:
            # Some outages are short enough to go unnoticed.
            if time.monotonic() > repairs.setdefault(sign, time.monotonic() + dice.choice([0.3, 2]) * timeout):
                _repair(job, int(sign.stem.removeprefix("steps")), sign.suffix)
                sign.unlink()
                del repairs[sign]
        processes = {rank: job.processes[rank] for rank in range(HOSTS)}
        if not repairs and all(process.exitcode is not None for process in processes.values()):
            return True
        steps = max((step for rank in processes for step, _ in job.steps_of(rank)[-1:]), default=0)
        is_training = steps < (EPOCHS - 1) * STEPS_PER_EPOCH and any(each.is_alive() for each in processes.values())
        for rank, process in processes.items():
            is_out = any(sign.stem == f"steps{rank}" for sign in repairs)
            if process.exitcode and is_training and not is_out and (rank or job.has_own_store):
                job.start(rank, second_lives.pop(rank, None))
        time.sleep(0.05)
    return False


def _repair(job: Job, rank: int, damage: str) -> None:
    if damage == ".cut":
        subprocess.run(job.network[rank].command(["ip", "link", "set", INTERFACE, "up"]), check=True)
    elif job.processes[rank].is_alive():
        os.kill(job.processes[rank].pid, signal.SIGCONT)


def _faults_of(job: Job) -> list[str]:
    results = [result for rank in range(HOSTS) if (result := job.result_of(rank))]
    faults = [] if results else ["no host finished"]
    if any(result["weights"] != results[0]["weights"] for result in results):
        faults.append("the hosts that finished hold different models")
    try:
        saved = load_checkpoint(job.folder / "last.ckpt")
        if len(saved["gossip"]["nodes"]) != HOSTS:
            faults.append("the checkpoint lacks a node")
    except Exception as error:
        faults.append(f"the checkpoint does not load: {error}")
    return faults


def main(argv: list[str]) -> None:
    parser = command_parser("benchmark chaos", __doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=3.0, help="The strategy's, after which a silent host is lost.")
    config = parser.parse_args(argv)
    tally, failed = Counter[str](), 0
    with hosts(HOSTS + 1) as network:
        for seed in range(config.first_seed, config.first_seed + config.rounds):
            with tempfile.TemporaryDirectory() as folder:
                happened, faults = chaos_round(seed, network, Path(folder), config.timeout)
                print(f"round {seed}: {', '.join(happened)}: {'; '.join(faults) or 'fine'}", flush=True)
                for log in sorted(Path(folder).glob("log*")) if faults else ():
                    print(f"--- {log.name}\n{log.read_text()[-3000:]}")
            tally.update(happened)
            failed += bool(faults)
    print(
        f"{failed} of {config.rounds} rounds failed. " + ", ".join(f"{n} x {what}" for what, n in sorted(tally.items()))
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main(sys.argv[1:])
