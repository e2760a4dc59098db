"""The pooled baseline, and what an accuracy cost in bytes and modelled time."""

import csv
from pathlib import Path

import pytest
import torch
from commands import run_command
from PIL import Image
from train_jobs import GOSSIP, TINY, refusal, train, weights

from litflock.runs.costs import CostConfig, with_costs
from litflock.scripts.cli import main

MODEL_BYTES = 4 * (64 * 8 + 8 + 8 * 3 + 3)
#: 1,000 bytes a second, and a second for a round trip.
LINKS = "--bandwidth_mbps 0.008 --delay_ms 500 --step_seconds 2"


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_pooled_is_plain_training_at_the_global_batch_of_the_nodes(capsys):
    train(f"{TINY} --batch_size 32 --epochs 2", "plain")
    results = train(f"{GOSSIP} --strategy gossip --algorithm pooled --epochs 2")
    assert torch.equal(weights("run"), weights("plain"))
    assert "ignores --alpha, --final_rounds with --algorithm pooled" in capsys.readouterr().err
    assert [results["config"][name] for name in ("algorithm", "nodes", "batch_size", "alpha")] == ["pooled", 4, 8, None]
    assert train("--resume --epochs 3")["steps"] == 9
    assert "Pass --nodes" in refusal(capsys, f"train {TINY} --algorithm pooled")


def test_the_time_of_gossip_follows_from_its_messages_and_the_report_takes_other_links(capsys):
    results = train(f"{GOSSIP} --algorithm dsgd --epochs 2 {LINKS} --target_accuracy 0.01")
    step = 2 + 1 + 2 * MODEL_BYTES / 1000
    assert [record["modelled_seconds"] for record in results["history"]] == pytest.approx([3 * step, 6 * step])
    assert results["modelled_seconds_to_target"] == pytest.approx(3 * step)
    assert results["bytes_to_target"] == 3 * 2 * MODEL_BYTES
    assert "Modelled time until 1.0%" in capsys.readouterr().out

    main(["report", "run", "--delay_ms", "0"])
    assert float(rows_of("report/runs.csv")[0]["modelled_seconds"]) == pytest.approx(6 * (step - 1))
    page = Path("report/report.html").read_text()
    assert "Accuracy by modelled time" in page and "0.008 Mbit/s, 0 ms delay" in page


def test_the_target_is_met_by_the_servers_model_where_there_is_one_and_otherwise_by_the_nodes():
    def cost(server_bytes):
        record = {"node_accuracy": [0.2, 0.4], "consensus_accuracy": 0.9, "bytes_sent": 7}
        results = {"history": [{**record, "traffic": {"server_bytes_sent": server_bytes}}]}
        return with_costs(results, CostConfig(target_accuracy=0.5))["bytes_to_target"]

    assert (cost(0), cost(100)) == (None, 7)


def test_a_sweep_compares_rules_with_their_own_rounds_in_bytes_and_time():
    flags = f"{GOSSIP} --accelerator cpu --epochs 2 {LINKS} --target_accuracy 0.01"
    run_command(f"sweep {flags} --oversubscribe --grid algorithm=pooled,fedavg local_steps=3 --out out")
    pooled, fedavg = rows_of("out/sweep.csv")
    assert (float(pooled["modelled_seconds"]), float(pooled["bytes_sent"])) == (12, 0)
    assert (float(fedavg["bytes_sent"]), float(fedavg["bytes_to_target"])) == (2 * MODEL_BYTES, MODEL_BYTES)
    assert float(fedavg["bytes_sent_by_server"]) == 2 * 4 * MODEL_BYTES
    assert float(fedavg["modelled_seconds"]) == pytest.approx(12 + 4 * (1 + MODEL_BYTES / 1000))
    assert Image.open("out/costs.png").width > 1000


def test_ddp_is_modelled_as_a_ring_all_reduce():
    run_command(f"train {TINY} --epochs 1 --devices 2 {LINKS} --out run")
    run_command("report run")
    assert float(rows_of("report/runs.csv")[0]["modelled_seconds"]) == pytest.approx(6 * (4 + MODEL_BYTES / 1000))
