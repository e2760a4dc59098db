import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from train_jobs import refusal, settings_of

from litflock.launching.world import World, current_world
from litflock.scripts.cli import main

CLEAN = "dataset: cifar10\nnodes: 10\nlr: 1e-3\nout: runs/café\ntrainer:\n  max_steps: 5\n"


def test_the_gut_scripts_spellings_are_aliases():
    config = settings_of(["--skew=0.1", "--world_size", "16", "--normtype", "evonorm", "--gamma", "0.5", "--nesterov"])
    assert (config.alpha, config.nodes, config.norm, config.averaging_rate) == (0.1, 16, "evonorm", 0.5)
    assert config.nesterov is True


@pytest.mark.parametrize(("flags", "strategy"), [("", "single"), ("--devices 2", "ddp"), ("--alpha 1", "gossip")])
def test_the_strategy_follows_from_the_flags(flags, strategy):
    assert settings_of(flags.split()).strategy == strategy


def test_a_flag_overrides_a_file_which_overrides_a_recipe_in_any_order():
    Path("recipe.yaml").write_text("lr: 1\nseed: 1\nepochs: 1\ncompile: true\ntrainer: {max_steps: 1, precision: 64}")
    Path("own.yaml").write_text("recipe: recipe.yaml\nlr: 2\nseed: 2\ntrainer.max_steps: 2\n")
    config = settings_of(["--lr", "3", "--compile", "false", "--trainer.min_steps", "3", "--config", "own.yaml"])
    assert (config.lr, config.seed, config.epochs, config.compile) == (3, 2, 1, False)
    assert config.trainer == {"max_steps": 2, "precision": 64, "min_steps": 3}


def test_trainer_arguments_with_a_flag_of_their_own_set_that_flag():
    config = settings_of(["--trainer.max_epochs", "7", "--trainer.devices", "2"])
    assert (config.epochs, config.devices, config.trainer) == (7, 2, {})


def test_the_printed_configuration_gives_the_same_one_again(capsys):
    flags = ["--recipe", "fmnist-ring16-alpha0.1-qg-gutm", "--seed", "4", "--trainer.max_steps", "9"]
    with pytest.raises(SystemExit) as stop:
        main(["train", *flags, "--print_config"])
    Path("printed.yaml").write_text(printed := capsys.readouterr().out)
    assert not stop.value.code and yaml.safe_load(printed)["nodes"] == 16
    assert settings_of(["--config", "printed.yaml"]) == settings_of(flags)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("  max", "\tmax").replace(": ", ":\u00a0").encode(),
        CLEAN.replace("cifar10", "“cifar10”").replace("nodes: 10", "World-Size: 010").encode(),
        f"```yaml\nformat_version: '1'\n{CLEAN}```\n".encode(),
        f"---\n# mine\nformat_version: 1\nseed:\n{CLEAN}\n---\n".encode(),
    ],
)
def test_files_as_people_save_them(saved):
    Path("saved.yaml").write_bytes(saved)
    config = settings_of(["--config", "saved.yaml"])
    assert (config.dataset, config.nodes, config.lr, config.out) == ("cifar10", 10, 0.001, "runs/café")
    assert (config.trainer, config.seed) == ({"max_steps": 5}, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nlr: 2", "line 2: 'lr' is given twice"),
        ("alpha: 1\nskew: 2", "sets alpha twice"),
        ("epoch: 3", "Did you mean epochs?"),
        ("lr: 0,1", "--lr must be a number, not '0,1'"),
        ("lr = 0.1", "one `name: value` a line"),
        ("# nothing", "is empty"),
        ("lr: [1", "line 1"),
        ("trainer: 3", "trainer"),
        ("format_version: 2", "Upgrade litflock"),
        ("lr: !!python/name:os.getcwd", "line 1"),
        pytest.param("#" * 2**21, "over the limit", id="huge"),
    ],
)
def test_a_bad_file_is_named(capsys, text, message):
    Path("bad.yaml").write_text(text)
    for flag in ("--config", "--recipe"):
        said = refusal(capsys, f"train {flag} bad.yaml")
        assert message in said and "bad.yaml" in said


def test_other_commands_read_their_files_the_same_way(capsys):
    Path("saved.yaml").write_bytes("Skew: 0.25\r\n".encode("utf-16"))
    with pytest.raises(SystemExit):
        main(["partition", "--config", "saved.yaml", "--print_config"])
    assert yaml.safe_load(capsys.readouterr().out)["alpha"] == 0.25


def test_flag_mistakes_are_answered_without_torch():
    code = "import sys; from litflock.scripts.train import parse; parse([]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_srun_makes_a_job_and_sbatch_alone_does_not(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "6")
    monkeypatch.setenv("SLURM_PROCID", "4")
    assert current_world() == World()
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "6")
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    assert current_world() == World(rank=4, size=6, local_size=3, launcher="slurm")
