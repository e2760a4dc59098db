import csv
import itertools
import json
import multiprocessing
from pathlib import Path

import numpy as np
import pytest
import yaml

from litflock.launching.processes import RankError
from litflock.scripts.cli import main
from litflock.serving.clients import read_clients
from litflock.serving.colocation import run_as_threads
from litflock.serving.policies import Rules
from litflock.serving.turns import Device


def client(options="", **settings):
    arch = f"latency_models.Small:{options or 'after=0'}"
    return {"arch": arch, "image_size": 4, "warmup_steps": 2, **settings}


def write(*clients):
    Path("clients.yaml").write_text(yaml.safe_dump({"clients": list(clients)}))


def colocate(flags=""):
    # An idle-priority client would starve on a busy machine.
    main(["colocate", "clients.yaml", "--out", "out", "--idle_priority", "false", *flags.split()])


def in_threads(policy, accelerator="cpu"):
    """The runner for CUDA, which works on a CPU too."""
    clients = read_clients("clients.yaml")
    rules = Rules(policy=policy, accelerator=accelerator, threads=1, budget=0.0, idle_priority=False)
    return run_as_threads(clients, rules, Device(len(clients)))


def spans(diary):
    return np.loadtxt(diary, ndmin=2)[2:].tolist()


@pytest.mark.slow
def test_a_policy_is_compared_with_each_client_alone(capsys):
    write(client(mode="train"), client(rps=20, arrivals="uniform", requests=8))
    colocate("--policy priority")
    training, serving = (json.loads(Path(f"out/client_{index}.json").read_text()) for index in range(2))
    alone = json.loads(Path("out/isolated/client_1.json").read_text())
    assert (serving["policy"], serving["requests"], serving["high_priority"]) == ("priority", 6, True)
    assert training["throughput"] == pytest.approx(training["requests"] / training["seconds"])
    assert json.loads(Path("out/isolated/client_0.json").read_text())["seconds"] == pytest.approx(alone["seconds"])
    rows = list(csv.DictReader(Path("out/comparison.csv").read_text().splitlines()))
    assert [row["policy"] for row in rows] == ["isolated", "isolated", "priority", "priority"]
    assert float(rows[3]["p95_ratio"]) == pytest.approx(serving["p95_latency"] / alone["p95_latency"])
    assert Path("out/tradeoff.png").exists() and Path("out/latency.png").exists()
    assert "p95 vs alone" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        colocate()
    assert "holds a finished run" in capsys.readouterr().err


def test_temporal_runs_one_request_at_a_time_in_real_processes():
    write(
        client("diary=a", mode="train"), client("diary=b"), client("diary=c", rps=20, arrivals="uniform", requests=12)
    )
    colocate("--policy temporal --baseline false")
    high = spans("c")
    in_order = sorted(span for diary in "abc" for span in spans(diary) if span[0] <= high[-1][0])
    assert len(high) == 10
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(in_order))


@pytest.mark.parametrize("policy", ["temporal", "priority"])
def test_a_closed_loop_with_priority_leaves_no_room(policy):
    write(client(mode="train"), client("diary=high", mode="train", requests=32))
    training, high = in_threads(policy)
    assert high["requests"] == 30
    assert training["requests"] == 0


def test_shared_clients_start_together_and_stop_with_the_one_that_has_priority():
    write(client("diary=a", requests=5), client("diary=b", rps=0.001), client("diary=c", rps=5, requests=5, seed=0))
    short, sleeper, high = in_threads("shared")
    last_warmup = max(np.loadtxt(diary)[1, 1] for diary in "abc")
    assert min(spans("a")[0][0], spans("c")[0][0]) > last_warmup
    assert (sleeper["requests"], sleeper["p95_latency"], sleeper["throughput"], high["requests"]) == (0, None, 0, 3)
    assert short["requests"] < 3 or "ran out of requests" in short["notes"][-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [("fault=crash,after=1", "the planted fault"), ("fault=kill,after=3", "Rank 0 was killed")],
)
def test_a_client_that_dies_ends_the_run(options, message, capsys):
    write(client(options), client(rps=1, requests=10_000))
    with pytest.raises(SystemExit) as stop:
        colocate("--policy temporal --baseline false")
    assert stop.value.code == 1
    assert message in capsys.readouterr().err
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("after", [1, 3])
def test_a_thread_that_crashes_ends_the_run(after):
    write(client(f"fault=crash,after={after}"), client(rps=0.001, requests=10_000))
    with pytest.raises(RankError, match=r"(?s)Client 0 .*the planted fault"):
        in_threads("temporal")


def test_an_unknown_network_is_refused_before_any_client_starts(capsys):
    write({"arch": "bert"}, client())
    with pytest.raises(SystemExit):
        colocate()
    printed = capsys.readouterr()
    assert "Unknown network 'bert'" in printed.err and not printed.out


@pytest.mark.gpu
def test_every_policy_runs_on_cuda_streams():
    write(client(mode="train"), client(mode="train", rps=20, requests=12))
    colocate("--accelerator cuda")
    rows = json.loads(Path("out/comparison.json").read_text())["rows"]
    assert len(rows) == 8 and all(row["requests"] for row in rows)
