import csv
import io
from pathlib import Path

import pytest
import torch
from commands import run_command
from train_jobs import GOSSIP, TINY, Net, refusal, train

from litflock import catalog
from litflock.lit_models import ImageClassifier
from litflock.outputs.terminal import new_console
from litflock.runs import defaults
from litflock.runs.console import model_summary
from litflock.runs.flags import given_settings, run_config, run_parser
from litflock.scripts.recipes import TRAINING

PARAMETERS = 64 * 8 + 8 + 8 * 3 + 3


def test_the_main_job_in_small(capsys):
    flags = "--dataset synthetic:train_size=640,val_size=20 --arch lenet5 --strategy gossip --nodes 16 --graph ring"
    results = train(f"{flags} --alpha 0.1 --algorithm qg-gutm --epochs 1 --seed 0 --devices 1")
    assert results["bytes_sent"] == [2 * 2 * 61_706 * 4] * 16
    assert results["bytes_sent_final"] == [50 * 2 * 61_706 * 4] * 16
    final = {"batch_size": 32, "lr": 0.1, "momentum": 0.9, "weight_decay": 0, "schedule": "steps", "scaling": 0.01}
    assert final.items() <= results["config"].items()
    assert results["config"].keys() == run_parser().get_defaults().as_dict().keys() - {"config"}
    assert (results["format_version"], results["resumed_at_step"], results["fused"]) == (1, None, True)
    assert results["versions"]["torch"] == torch.__version__
    assert len(results["graph"]["links"]) == 32
    assert ImageClassifier.load_from_checkpoint("run/last.ckpt").network.fc3.out_features == 10
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("61,706", "Epoch 1/1", "after the final rounds"))


def test_accuracies_are_those_of_the_nodes_before_and_after_the_final_rounds():
    results = train(f"{GOSSIP} --algorithm dsgd --alpha 0.01 --epochs 1 --averaging_rate 0.1 --final_rounds 300")
    module = ImageClassifier.load_from_checkpoint("run/last.ckpt", network=Net(3, 1, 8))
    images, labels = next(iter(catalog.build_data(results["config"]["dataset"]).val_dataloader()))
    average = (module(images).argmax(dim=1) == labels).float().mean().item()
    assert results["consensus_accuracy"] == pytest.approx(average)
    assert results["node_accuracy_final"] == pytest.approx([average] * 4)
    assert results["node_accuracy"] != pytest.approx([average] * 4)
    assert [sum(row) / 3 for row in results["class_accuracy"]] == pytest.approx(results["node_accuracy"])
    lines = Path("run/metrics.csv").read_text().splitlines()
    logged = [row["val/acc"] for row in csv.DictReader(lines) if row["val/acc"]]
    assert [float(value) for value in logged] == pytest.approx([sum(results["node_accuracy"]) / 4])


def test_one_model_learns_and_has_no_node_figures():
    results = train(f"{TINY} --epochs 4")
    assert results["consensus_accuracy"] > 0.9
    assert results["node_accuracy"] is results["node_accuracy_final"] is results["bytes_sent"] is None
    assert len(results["epoch_seconds"]) == 4 and min(results["epoch_seconds"]) > 0


@pytest.mark.parametrize(
    ("flags", "validated"),
    [
        ("--epochs 5 --val_every 2", [6, 12, 15]),
        ("--epochs 2 --val_every 0", [6]),
        ("--trainer.max_steps 4 --val_every 5", [4]),
    ],
)
def test_the_last_step_is_always_validated(flags, validated):
    history = train(f"{GOSSIP} {flags}")["history"]
    assert [record["step"] for record in history if record["node_accuracy"]] == validated
    assert [record["step"] for record in history if "val/acc" in record["metrics"]] == validated


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--algorithm dsgd", {"momentum": 0, "lr": 0.1, "weight_decay": 0}),
        ("--algorithm gut", {"momentum": 0}),
        ("--algorithm all-reduce", {"momentum": 0.9}),
        ("--algorithm qg-gutm --nesterov", {"optimizer": "nesterov", "momentum": 0.9}),
        ("--algorithm dsgd --optimizer adam", {"lr": 1e-3, "momentum": None}),
        ("--algorithm dpa:beta1=0.5", {"momentum": 0.5, "schedule": "constant", "warmup": 0.25}),
        ("--algorithm auto --arch lenet5", {"lr": 0.05, "momentum": 0.9, "schedule": "steps", "batch_size": 32}),
        ("--algorithm auto --optimizer adam --schedule cosine", {"lr": 1e-3, "schedule": "cosine", "warmup": 0}),
        ("--algorithm gradient-all-reduce", {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}),
        ("--algorithm diloco", {"local_steps": 100}),
        ("--algorithm diloco --local_steps 1", {"local_steps": 1}),
        ("--strategy single", {"arch": "resnet20", "norm": "batch", "weight_decay": 5e-4, "momentum": 0.9}),
    ],
)
def test_defaults(flags, expected):
    config = defaults.with_run_defaults(run_config(given_settings(flags.split(), TRAINING)))
    assert expected.items() <= defaults.with_module_defaults(config, catalog.usual_shape("cifar10")).settings().items()


def test_gossip_options_reach_the_strategy():
    Path("edges.txt").write_text("0 1\n1 2\n2 3\n")
    options = "--graph edges.txt --local_steps 3 --message_dtype bfloat16 --fuse false"
    results = train(f"{GOSSIP} --algorithm dsgd --epochs 2 {options}")
    assert results["bytes_sent"] == [links * 2 * PARAMETERS * 2 for links in (1, 2, 2, 1)]
    assert results["fused"] is False


def test_a_flag_overrides_the_rules_own_option():
    results = train(f"{GOSSIP} --epochs 1 --algorithm qg-dsgdm:beta=0.3 --momentum 0.5")
    assert results["algorithm_settings"]["beta"] == results["config"]["momentum"] == 0.5
    results = train(f"{GOSSIP} --epochs 1 --algorithm gut:scaling=0.3 --scaling 0.2", "other")
    assert results["algorithm_settings"]["scaling"] == results["config"]["scaling"] == 0.2


def test_val_split_is_held_back_before_partitioning():
    results = train(f"{GOSSIP} --epochs 1 --val_split 0.25")
    assert [sum(row) for row in results["partition"]["class_counts"]] == [18] * 4


def test_a_users_module_data_and_rule():
    flags = "--arch train_jobs.Regressor --dataset train_jobs.Sites --algorithm train_jobs.OwnRule --lr 0.2 --epochs 8"
    results = train(flags)
    assert (results["config"]["nodes"], results["config"]["batch_size"], results["node_accuracy"]) == (3, 4, None)
    learnt = torch.load("run/last.ckpt", weights_only=True)["state_dict"]["line.weight"]
    torch.testing.assert_close(learnt, torch.ones(1, 2), atol=0.02, rtol=0)


def test_each_site_is_scored_on_its_own_validation_set_and_the_worst_is_named(capsys):
    results = train("--dataset train_jobs.NamedSites --arch train_jobs.Net --strategy gossip --epochs 5 --lr 1")
    assert (results["node_names"], results["node_accuracy"]) == (["north", "south"], [1, 0])
    assert "Worst site (south)" in capsys.readouterr().out
    whole = train(f"{GOSSIP} --alpha 0.01 --algorithm local --epochs 2", "whole")
    own = train(f"{GOSSIP} --alpha 0.01 --algorithm local --epochs 2 --split_evaluation", "own")
    assert sum(own["node_accuracy"]) > sum(whole["node_accuracy"])


def test_at_half_the_participation_the_clients_send_half(capsys):
    flags = f"{GOSSIP} --algorithm fedavg --local_steps 1 --epochs 2"
    half, full = train(f"{flags} --participation 0.5", "half"), train(flags, "full")
    assert 2 * sum(half["bytes_sent"]) == sum(full["bytes_sent"]) == 6 * 4 * PARAMETERS * 4
    assert half["node_accuracy"].count(None) == 2 and "nan" not in capsys.readouterr().out
    assert train("--resume --epochs 3", "half")["config"]["participation"] == 0.5


def test_the_shape_of_a_users_data_is_found():
    results = train("--dataset train_jobs.Pictures --arch train_jobs.Net --nodes 2 --alpha 1 --epochs 1")
    assert results["parameters"] == 50 * 8 + 8 + 8 * 4 + 4


def test_a_gossip_recipe_runs_pooled_under_another_strategy(capsys):
    assert train(f"{GOSSIP} --strategy single --epochs 1")["steps"] == 12
    assert "ignores --nodes, --alpha" in capsys.readouterr().err


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    train(f"{TINY} --epochs 1")
    assert "Epoch 1, training" in capsys.readouterr().out


def test_the_summary_counts_frozen_parameters_apart():
    module = ImageClassifier(Net(3, 1, 8))
    module.network[1].requires_grad_(False)
    console = new_console()
    console.file = io.StringIO()
    console.print(model_summary(module))
    assert ["Total", "Net", str(PARAMETERS), "27"] in [line.split() for line in console.file.getvalue().splitlines()]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch lenet6", "Did you mean 'lenet5'"),
        ("--dataset fmnsit", "Did you mean 'fmnist'"),
        ("--algorithm gutt", "Did you mean 'gut'"),
        ("--graph rnig", "Did you mean 'ring'"),
        ("--strategy gosip", "Did you mean 'gossip'"),
        ("--optimizer adamm", "Did you mean 'adam'"),
        ("--schedule cosin", "Did you mean 'cosine'"),
        ("--partition iidd", "Did you mean 'iid'"),
        ("--recipe fmnist-ring16-alpha0.1-dsg", "Did you mean 'fmnist-ring16-alpha0.1-dsgd'"),
        ("--epoch 3", "Did you mean --epochs"),
        ("--trainer.max_step 3", "Did you mean 'max_steps'"),
        ("--trainer.max_steps many", "--trainer.max_steps must be a whole number"),
        ("--trainer.accumulate_grad_batches 0", "accumulate_grad_batches"),
        ("--trainer.num_nodes 2", "torchrun"),
        ("--arch nowhere.Net", "Cannot import"),
        ("--dataset synthetic:size=3", "no option 'size'"),
        ("--arch train_jobs.Regressor --weight_decay 0.1", "no option 'weight_decay'"),
        ("--nodes two", "--nodes must be a whole number"),
        ("--epochs 0", "--epochs must be a whole number of at least 1"),
        ("--lr -1", "lr must be"),
        ("--alpha 0", "--alpha must be above 0"),
        ("--alpha -1", "--alpha must be above 0"),
        ("--devices 5", "5 processes are more than the 4 nodes"),
        ("--strategy single --devices 2", "--strategy ddp"),
        ("--nodes 97", "97 nodes cannot share 96"),
        ("--graph petersen", "10"),
        ("--algorithm qg-gutm --scaling 0.5", "scaling"),
        ("--dataset fmnist --data_dir nothing", "Fashion-MNIST is not in nothing"),
        ("--resume --overwrite", "only one"),
        ("--out /dev/null/run", "not a writable folder"),
    ],
)
def test_a_mistake_gets_a_short_answer_and_writes_nothing(capsys, monkeypatch, flags, message):
    monkeypatch.setenv("LITFLOCK_OFFLINE", "1")
    assert message in refusal(capsys, f"train {GOSSIP} --out run {flags}")
    assert not list(Path().glob("run/[!.]*"))


def test_data_that_is_split_for_another_node_count(capsys):
    line = "train --arch train_jobs.Regressor --dataset train_jobs.Sites --nodes 4"
    assert "split among 3 nodes, not 4" in refusal(capsys, line)


def test_a_module_of_the_older_package_is_not_taken_for_a_plain_network():
    Path("older.py").write_text("import pytorch_lightning as pl\n\nclass Module(pl.LightningModule): ...\n")
    assert "of pytorch_lightning" in run_command(f"train {TINY} --arch older.Module", status=2)


def test_diverged_weights_are_not_saved(capsys):
    assert "diverged" in refusal(
        capsys, "train --arch train_jobs.Regressor --dataset train_jobs.Sites --lr 1e9 --out run"
    )
    assert not Path("run/last.ckpt").exists()


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [TINY, GOSSIP])
def test_training_on_a_gpu(flags):
    results = train(f"{flags} --epochs 6")
    assert results["config"]["accelerator"] == "cuda" and results["consensus_accuracy"] > 0.5
