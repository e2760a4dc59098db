import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litflock.common.errors import UsageError
from litflock.scripts.cli import main
from litflock.serving import server
from litflock.serving.search import highest_rate
from litflock.serving.server import Server
from litflock.serving.workload import Workload

STRANGER = "--arch latency_models.Stranger --image_size 4 --channels 1 --classes 10"


def latency(flags):
    main(["latency", "--out", "out", "--requests", "14", "--warmup_steps", "2", *flags.split()])
    return json.loads(Path("out/client_0.json").read_text())


def refusal(flags, capsys):
    with pytest.raises(SystemExit) as stop:
        latency(flags)
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_a_named_network_replays_a_trace(capsys):
    Path("gaps.json").write_text("[0.002, 0.006]")
    result = latency("--arch lenet5 --batch_size 4 --trace gaps.json --rps 1")
    assert 0 < result["p50_latency"] <= result["p95_latency"] <= result["p99_latency"]
    assert result["mean_latency"] == pytest.approx(result["queueing"]["mean_ms"] + result["service"]["mean_ms"])
    assert (result["requests"], result["arrivals"], result["rps"]) == (12, "trace", pytest.approx(250))
    assert result["samples_per_second"] == pytest.approx(4 * result["throughput"])
    assert result["phases"]["backward"]["max_ms"] == 0
    assert "2 gaps for 12 requests, so it repeats" in capsys.readouterr().out
    assert {path.name for path in Path("out").iterdir()} == {"client_0.json", "latency.png", "phases.png"}
    assert "holds a finished run" in refusal("--arch lenet5", capsys)


@pytest.mark.parametrize("mode", ["inference", "train"])
def test_a_users_module_is_served(mode):
    result = latency(f"{STRANGER} --mode {mode}")
    assert result["arrivals"] == "closed"
    assert (result["phases"]["optimizer"]["max_ms"] > 0) == (mode == "train")


def test_training_with_the_profiler_and_serving_its_checkpoint(monkeypatch, capsys):
    data = "synthetic:train_size=64,val_size=8,channels=2,image_size=8,num_classes=3"
    flags = "--latency --latency_warmup_steps 1 --trace_start 1 --trace_steps 1 --batch_size 16 --epochs 1 --out run"
    main(["train", "--dataset", data, "--arch", "resnet8", "--norm", "group", *flags.split()])
    results = json.loads(Path("run/results.json").read_text())
    assert (results["latency"]["steps"], results["latency"]["steps_per_epoch"]) == (3, 4)
    assert sum(results["phase_ms"].values()) == pytest.approx(results["latency"]["step"]["mean_ms"])
    assert Path("run/trace-train-rank0.json").exists() and Path("run/phases.png").exists()
    assert "latency/p99_ms" in Path("run/metrics.csv").read_text()

    served, serve = [], server.Server.serve
    monkeypatch.setattr(server.Server, "serve", lambda self, *args: served.append(self.module) or serve(self, *args))
    saved = torch.load("run/last.ckpt", weights_only=True)["state_dict"]
    latency("--checkpoint run/last.ckpt")
    torch.testing.assert_close(served[0].state_dict(), saved)

    torch.save(served[0].network.state_dict(), "plain.pt")
    assert "does not name its network" in refusal("--checkpoint plain.pt --overwrite", capsys)
    assert "does not fit lenet5" in refusal("--checkpoint plain.pt --arch lenet5 --overwrite", capsys)
    latency("--checkpoint plain.pt --arch resnet8 --norm group --channels 2 --classes 3 --overwrite")
    torch.testing.assert_close(served[1].state_dict(), saved)


@pytest.fixture
def ten_millisecond_server(monkeypatch):
    """The real pacing and statistics around a model that takes 10 ms of virtual time."""
    from virtual_time import Clock

    from litflock.callbacks.latency.records import RequestRecord, StepRecord
    from litflock.callbacks.latency.report import build_report

    def serve(self, loader):
        clock, record = Clock(), StepRecord()
        loader.clock, loader.sleep, loader.loader, record.requests = clock, clock.sleep, [0], RequestRecord()
        for _ in loader:
            clock.sleep(0.01)
            record.add({"forward": 0.01}, 1)
            record.requests.add(loader.request, clock())
        return build_report([record])

    monkeypatch.setattr(server.Server, "serve", serve)


def test_the_search_brackets_the_objective(ten_millisecond_server):
    result = latency(f"{STRANGER} --slo_ms 50 --requests 2000 --rates 120")
    assert result["capacity_rps"] == pytest.approx(100)
    assert result["p99_latency"] <= 50 and result["rps"] == result["max_rps"]
    above = next(row for row in result["load_curve"] if row["rps"] > result["max_rps"])
    assert above["p99_latency"] > 50 and above["rps"] < 1.05 * result["max_rps"]
    assert result["load_curve"][-1]["overloaded"]
    assert Path("out/load.png").exists() and Path("out/load.csv").exists()


def test_even_arrivals_reach_capacity_and_nothing_beats_the_service_time(ten_millisecond_server, capsys):
    assert latency(f"{STRANGER} --slo_ms 11 --arrivals uniform")["max_rps"] > 95
    assert latency(f"{STRANGER} --slo_ms 9 --overwrite")["max_rps"] is None
    assert "No rate keeps p99 under 9 ms" in capsys.readouterr().out
    assert not Path("out/load.png").exists()


@settings(max_examples=50, derandomize=True, database=None)
@given(st.floats(0, 100))
def test_the_search_ends_just_under_any_limit(limit):
    found = highest_rate(lambda rate: rate <= limit, capacity=100)
    assert found is None if limit < 100 / 16 else 0.95 * limit <= found <= limit


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "No model is named"),
        ("--arch resnt50", "Unknown network 'resnt50'. Did you mean 'resnet50'?"),
        ("--arch lenet5 --rps -3", "negative"),
        ("--arch lenet5 --rates 0", "Each of --rates"),
        ("--arch lenet5 --slo_ms 0", "--slo_ms"),
        ("--arch lenet5 --batch_size 0", "batch_size"),
        ("--arch lenet5 --requests 1", "1 requests leave nothing to measure after 2 warm-up steps"),
        ("--arch lenet5 --trace missing.json", "Cannot read the trace"),
        ("--arch lenet5 --precision 7", "Precision '7' is invalid"),
        ("--arch lenet5 --dataset fmnist --image_size 9", "shape synthetic data"),
        ("--checkpoint missing.ckpt", "no checkpoint at"),
        ("--arch latency_models.Stranger", "fails on its first batch"),
    ],
)
def test_mistakes_are_named(flags, message, capsys):
    assert message in refusal(flags, capsys)
    assert not Path("out").exists()


def test_a_checkpoint_cannot_name_code_to_run():
    saved = {"state_dict": {"weight": torch.zeros(1)}, "hyper_parameters": {"network": "os.makedirs:name=planted"}}
    torch.save(saved, "theirs.ckpt")
    with pytest.raises(UsageError, match="Give the arch"):
        Server(Workload(checkpoint="theirs.ckpt"), "cpu")
    assert not Path("planted").exists()


def test_a_secret_among_the_options_reaches_no_file_and_no_table(capsys, monkeypatch):
    network = "import torch\n\ndef build(api_key):\n    return torch.nn.Conv2d(1, 2, 1)\n"
    Path("keyed_network.py").write_text(network)
    monkeypatch.syspath_prepend(".")
    result = latency("--arch keyed_network.build:api_key=planted-value --image_size 4 --channels 1")
    assert "keyed_network.build" in result["config"]["arch"]
    assert "planted-value" not in json.dumps(result) + "".join(capsys.readouterr())
