import os
import statistics
from pathlib import Path

import pytest
import yaml
from image_files import serving, write_fashion_mnist
from offline_wandb import offline_runs
from PIL import Image
from ranks import free_port
from train_jobs import GOSSIP, TINY, fault, train

import litflock.scripts.examples
from litflock.outputs import tracking
from litflock.scripts.cli import main


@pytest.fixture(autouse=True)
def wandb_of_its_own(tmp_path, monkeypatch):
    """No login, no files outside the test's folder, and no server but a closed port of this host."""
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.mark.parametrize("devices", [1, 2])
def test_a_job_is_one_run_with_its_metrics_tables_and_configuration(devices):
    tracked = (
        "--logger wandb --wandb_group mine --wandb_checkpoints --sharded_checkpoints --trainer.log_every_n_steps 1"
    )
    results = train(f"{GOSSIP} --algorithm qg-gutm --epochs 2 --devices {devices} {tracked}")
    (run,) = offline_runs("run")
    assert (run.info.project, run.info.run_group, run.info.job_type, run.exit_code) == ("litflock", "mine", "train", 0)
    assert results["config"].items() <= run.config.items()

    accuracies = [record["node_accuracy"] for record in results["history"]]
    assert len(run.values("train/loss")) == 6
    assert run.values("val/acc") == pytest.approx([statistics.fmean(nodes) for nodes in accuracies])
    assert run.values("nodes/acc_3") == [nodes[3] for nodes in accuracies]
    assert run.values("gossip/bytes_sent")[-1] == results["bytes_sent"][0]
    assert run.summary["result/consensus_accuracy"] == results["consensus_accuracy"]

    counts = results["partition"]["class_counts"]
    assert [row["samples"] for row in run.table("tables/partition")] == [count for row in counts for count in row]
    assert [list(row.values()) for row in run.table("tables/graph")] == results["graph"]["links"]
    assert (len(run.table("tables/class_accuracy")), len(run.table("tables/node_accuracy"))) == (12, 8)
    for name in ("partition", "graph", "class_accuracy", "node_accuracy"):
        assert Image.open(run.file(f"figures/{name}")).width > 500
    assert [artifact.type for artifact in run.artifacts].count("model") == 2
    model = next(artifact for artifact in run.artifacts if artifact.type == "model")
    names = sorted(Path(entry.path).name for entry in model.manifest.contents)
    assert names == ["last.ckpt"]


def test_without_a_login_it_runs_offline_and_a_resumed_job_continues_its_run(monkeypatch, capfd):
    monkeypatch.delenv("WANDB_MODE")
    with pytest.raises(RuntimeError, match="planned fault"):
        train(f"{TINY} --epochs 2 --logger wandb {fault(13)}")
    assert "wandb runs offline, as nobody is logged in" in capfd.readouterr().err
    monkeypatch.setenv("WANDB_MODE", "offline")
    train(f"{TINY} --epochs 2 --logger wandb --resume")
    first, second = offline_runs("run")
    assert first.info.run_id == second.info.run_id
    assert (first.exit_code, second.exit_code, len(first.values("val/acc")), len(second.values("val/acc"))) == (
        1,
        0,
        1,
        1,
    )


def test_with_a_login_it_is_online_only_if_the_server_answers(monkeypatch, tmp_path):
    monkeypatch.setattr("wandb.login", lambda prompt, verify: not prompt)
    assert "cannot be reached" in tracking._why_not_online(os.environ["WANDB_BASE_URL"])
    with serving(tmp_path) as (address, _):
        assert tracking._why_not_online(address) is None


def test_the_sweep_configuration_runs_as_an_agent_would(monkeypatch):
    sweep = yaml.safe_load((Path(litflock.scripts.examples.__file__).parent / "wandb_sweep.yaml").read_text())
    drawn = {name: space.get("max") or space["values"][-1] for name, space in sweep["parameters"].items()}
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    write_fashion_mnist(Path("data"))
    assert sweep["command"][:3] + sweep["command"][-1:] == ["${interpreter}", "-m", "${program}", "${args}"]
    main([*sweep["command"][3:-1], *(f"--{name}={value}" for name, value in drawn.items()), "--epochs=1", "--nodes=4"])
    (run,) = offline_runs(next(Path("runs").glob("*-trial")))
    assert (run.info.run_id, run.info.run_group) == ("trial", "sweep")
    assert drawn.items() <= run.config.items() and sweep["metric"]["name"] in run.summary
