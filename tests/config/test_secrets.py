"""No secret among a command's settings reaches what it shows, stores for others or uploads."""

import json
import random
import shlex
import stat
import string
import sys
from pathlib import Path

import pytest
import torch
from commands import run_command
from train_jobs import TINY, refusal, train

from litflock.config.secrets import HIDDEN, without_secrets
from litflock.scripts.cli import main

SECRET = "Zq7-planted-x9"
USERS_CODE = """
from lightning.pytorch.loggers import CSVLogger
from litflock.datamodules import SyntheticDataModule

class Tracker(CSVLogger):
    def __init__(self, options: dict):
        super().__init__("tracked")

class Data(SyntheticDataModule):
    def __init__(self, accessToken, train_size=16, batch_size=8, fails=False):
        if fails or "planted" not in accessToken:
            raise ConnectionError(f"the server refused {accessToken}")
        super().__init__(batch_size=batch_size, train_size=train_size, val_size=8, image_size=4)
        self.hparams["accessToken"] = accessToken
"""
LOGGER = {"class_path": "own_classes.Tracker", "init_args": {"options": {"hosts": [{"API-KEY": SECRET}]}}}
DATASET = f"own_classes.Data:accessToken={SECRET}"
FLAGS = f"--dataset {DATASET} --arch train_jobs.Net --epochs 1 --trainer.logger '{json.dumps(LOGGER)}'"


@pytest.fixture
def users_code(monkeypatch):
    Path("own_classes.py").write_text(USERS_CODE)
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "own_classes", raising=False)


def leaks(*folders):
    """The files that have the secret in their path or content, in any case."""
    files = [file for folder in folders for file in Path(folder).rglob("*") if file.is_file()]
    assert files
    return [file.name for file in files if SECRET.lower().encode() in (bytes(file) + file.read_bytes()).lower()]


NAMES = """api_key apiKey APIKEY X-Api-Key key token HF_TOKEN hftoken access_token_2 password PASSWD db_pass pwd
client_secret aws_secret_access_key credentials Authorization auth sas_token private-key"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_secret_is_hidden_however_it_is_written(name):
    draw = random.Random(name)
    secret = "q" + "".join(draw.choices(string.ascii_letters + string.digits + "+/_-!", k=20)) + "=="
    forms = [
        {"a": [{"b": {name: secret}}]},
        {name: {"user": "ada", "value": secret}},
        {name: [secret]},
        [[name, secret]],
        ["train", f"--trainer.logger.init_args.{name}", secret, "--epochs", "1"],
        [f"--trainer.logger.init_args.{name}={secret}"],
        f"my.Data:size=3,{name}={secret},seed=1",
        f"my.Data:size=3,{name}='a, {secret}'",
        f"my.Data:options={{'{name}': '{secret}'}}",
        f"https://example.org/weights?v=2&{name}={secret}&x=1",
        json.dumps({"init_args": {name: secret, "other": 1}}),
        json.dumps({"init_args": json.dumps({name: secret})}),
        f"{{class_path: my.Logger, init_args: {{{name}: {secret}}}}}",
        f"{name}: {secret}",
        f"postgresql://ada:{secret}@example.org/db",
    ]
    for form in forms:
        hidden = without_secrets(form)
        assert secret[1:12] not in repr(hidden) and HIDDEN in repr(hidden), form
        assert without_secrets(hidden) == hidden


def test_only_the_secret_goes():
    assert without_secrets("my.Data:size=3,token=abc,seed=1") == f"my.Data:size=3,token={HIDDEN},seed=1"
    assert without_secrets("https://abc@example.org:80/a") == f"https://{HIDDEN}@example.org:80/a"
    assert without_secrets({"password": 1234, "x": "hf_" + "a" * 34}) == {"password": HIDDEN, "x": HIDDEN}
    assert without_secrets({"metric_token": "9f8e7d6c5b4a39281706"}) == {"metric_token": HIDDEN}
    plain = {
        "max_tokens": 512,
        "tokenizer": "bert",
        "pad_token": "[PAD]",
        "monitor_key": "val/acc",
        "pin_memory": True,
        "api_key": None,
        "dataset": "my.Data:label_key=y,token_dim=64,url=https://example.org:80/a@2x.png",
        "author": "ada",
        "widths": [2, 1],
    }
    assert without_secrets(plain) == plain


def test_a_run_keeps_its_secrets_in_one_private_file_and_resumes_from_it(users_code, capfd, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_ARTIFACT_DIR", "NETRC"):
        monkeypatch.setenv(name, str(Path(name).absolute()))
    monkeypatch.setattr(sys, "argv", ["litflock", "train", *shlex.split(f"{FLAGS} --logger wandb")])
    main(sys.argv[1:])
    (run,) = Path("runs").iterdir()
    assert train("--resume --epochs 2 --logger csv", run)["resumed_at_step"] == 2
    main(["report", str(run)])
    # A data module that saves its arguments has them in its checkpoint.
    checkpoint = torch.load(run / "last.ckpt", weights_only=True)
    del checkpoint["datamodule_hyper_parameters"]
    torch.save(checkpoint, run / "last.ckpt")
    assert leaks("runs", "report") == ["config.yaml"]
    assert stat.S_IMODE((run / "config.yaml").stat().st_mode) == 0o600
    assert "--lr" in refusal(capfd, f"train {FLAGS} --out {run} --resume --lr 0.5")


def test_the_terminal_shows_no_secret(users_code, capfd):
    train(FLAGS)
    for line in (f"{FLAGS} --print_config", f"{FLAGS} --resume --dataset {DATASET},train_size=32 --out run"):
        with pytest.raises(SystemExit):
            main(["train", *shlex.split(line)])
    with pytest.raises(ConnectionError) as failure:
        train(f"{FLAGS} --dataset {DATASET},fails=true", "other")
    sys.excepthook(*failure._excinfo)
    said = "".join(capfd.readouterr())
    assert f"the server refused {HIDDEN}" in said and "was started with" in said and SECRET not in said

    Path("again.json").write_text(json.dumps(json.loads(Path("run/results.json").read_text())["config"]))
    assert "Give it with the secret" in refusal(capfd, "train --config again.json --out again")


def test_a_report_of_an_old_run_has_none():
    results = train(f"{TINY} --epochs 1", folder := f"runs/my.Data_token_{SECRET}-seed0")
    results["config"] |= {"dataset": f"my.Data:token={SECRET}", "trainer": {"logger": LOGGER}}
    Path(folder, "results.json").write_text(json.dumps(results))
    main(["report", "runs"])
    assert leaks("report") == []


def test_a_sweep_has_none_in_its_tables_folders_or_reasons(users_code, capfd):
    Path("grid.json").write_text(json.dumps({"grid": {"dataset": [DATASET, f"{DATASET},fails=true"]}}))
    line = (
        f"sweep --config grid.json --arch train_jobs.Net --epochs 1 --trainer.logger '{json.dumps(LOGGER)}' --out out"
    )
    said = run_command(f"{line} --trainer.enable_checkpointing false")
    assert f"the server refused {HIDDEN}" in said and SECRET not in said
    assert leaks("out") == ["config.yaml"]
    assert "1 of 2 cells are finished" in run_command(f"{line} --trainer.enable_checkpointing false")
    assert "only in a secret" in refusal(capfd, f"sweep --grid dataset={DATASET},{DATASET}2")
