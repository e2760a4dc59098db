"""`litflock train` on hosts that are jobs of their own, and that die or return."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from commands import Command, run_command
from ranks import free_port
from train_jobs import GOSSIP, train, weights

from litflock.scripts.cli import main

PACED = """--trainer.callbacks '[{"class_path": "train_jobs.UntilTold"}]' --trainer.log_every_n_steps 1"""


def hosts(count):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    return [{**shared, "WORLD_SIZE": str(count), "NODE_RANK": str(rank)} for rank in range(count)]


def test_lightnings_variables_make_one_job_of_plain_hosts():
    flags = f"{GOSSIP} --epochs 1 --trainer.precision 64-true"
    train(flags, "alone")
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Command(f"train {flags} --out run", env=env)) for env in hosts(2)]
        assert [each.status() for each in started] == [0, 0], started[0].output
    torch.testing.assert_close(weights("run"), weights("alone"), rtol=0, atol=1e-12)
    assert "job of its own" in run_command(f"train {flags} --on_failure continue --devices 2", status=2)


def test_stale_messages_work_among_the_commands_own_processes():
    run_command(f"train {GOSSIP} --epochs 1 --max_staleness 2 --devices 2 --out run")
    assert json.loads(Path("run/results.json").read_text())["steps"] == 3
    said = run_command(f"train {GOSSIP} --on_failure continue --latency", status=2, env=hosts(2)[0])
    assert "--latency needs every host to stay" in said


def test_simulated_absences_are_in_the_results_and_the_report():
    results = train(f"{GOSSIP} --epochs 4 --faults nodes=[2],start=0.25,end=0.75")
    assert results["absences"] == [{"nodes": [2], "from_step": 3, "to_step": 9}]
    main(["report", "run"])
    page = Path("report/report.html").read_text()
    assert "Nodes that were away" in page and "When nodes were away" in page


@pytest.mark.slow
def test_the_job_outlives_rank_0_which_returns_to_its_folder():
    port, places = free_port(), hosts(3)
    line = f"train {GOSSIP} --nodes 3 --epochs 20 {PACED} --on_failure continue --store 127.0.0.1:{port} --out run"
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(Command(f"store --port {port}"))
        store.reaches(lambda: psutil.Process(store.process.pid).net_connections())
        first, *others = (stack.enter_context(Command(line, env=env)) for env in places)
        first.reaches(Path("run/last.ckpt").exists)
        first.process.kill()
        first.status()
        # A host that is back before the others have switched to a graph without it has no absence.
        for _ in range(4):
            Path("rank1.steps").unlink()
            others[0].reaches(Path("rank1.steps").exists)
        Path("rank0.steps").unlink()
        again = stack.enter_context(Command(line, env=places[0]))
        again.reaches(Path("rank0.steps").exists)
        Path("hurry").touch()
        assert [each.status() for each in (again, *others)] == [0, 0, 0], [each.output for each in (again, *others)]
        os.kill(store.process.pid, signal.SIGTERM)
        assert store.status() == 143
    results = json.loads(Path("run/results.json").read_text())
    assert results["steps"] == 80 and [each["nodes"] for each in results["absences"]] == [[0]]
    steps = {line.partition(",")[0] for line in Path("run/metrics.csv").read_text().splitlines()}
    assert {"0", "79"} <= steps
