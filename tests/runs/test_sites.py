"""`litflock keygen`, `litflock ping` and `litflock train --roster`, each site in a process and a folder of its own."""

import contextlib
import json
import logging
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch
from commands import Command, run_command
from ranks import free_port
from train_jobs import TINY

import litflock
from litflock.scripts.cli import main

HOSTILE = "=<b>$x$ [red]Bodø"


def at_home(folder=".", version=None):
    def prepare():
        logging.getLogger().handlers.clear()  # pytest's would swallow the warnings.
        os.chdir(folder)
        litflock.__version__ = version or litflock.__version__

    return prepare


@pytest.fixture
def port(capsys):
    main(["keygen", "oslo", "--address", f"127.0.0.1:{(port := free_port())}"])
    for name in "bergen", HOSTILE:
        main(["keygen", name])
    Path("roster").mkdir()
    for card in Path().glob("*.card"):
        shutil.copy(card, "roster")
    return port


def test_keygen_writes_a_key_for_its_owner_alone_and_replaces_nothing(port):
    assert stat.S_IMODE(Path("oslo.key").stat().st_mode) == 0o600
    assert (
        f"address: 127.0.0.1:{port}" in Path("oslo.card").read_text() and "PRIVATE" not in Path("oslo.card").read_text()
    )
    before = Path("oslo.key").read_bytes()
    assert "exists already" in run_command("keygen oslo", status=2) and Path("oslo.key").read_bytes() == before
    assert "must be HOST:PORT" in run_command("keygen voss --address voss.example.org", status=2)
    assert "cannot be a site's name" in run_command("keygen ../voss", status=2) and not Path("voss.key").exists()


@pytest.mark.slow
def test_ping_says_who_answers_or_why_not(port):
    def ping(key, roster="roster", status=1):
        return run_command(f"ping --roster {roster} --key '{key}.key' --wait 0", status=status)

    assert f"nothing listens at 127.0.0.1:{port}" in ping("bergen")
    main(["keygen", "voss"]), main(["keygen", "oslo", "--out", "old", "--address", f"127.0.0.1:{port}"])
    shutil.copytree("roster", "with_voss"), shutil.copy("voss.card", "with_voss")
    shutil.copytree("roster", "outdated"), shutil.copy("old/oslo.card", "outdated")
    with Command("ping --roster roster --key oslo.key --wait 200", at_home()) as oslo:
        oslo.reaches(lambda: "Listening" in oslo.output)
        assert "Its roster probably lacks the current card of voss" in ping("voss", "with_voss")
        assert "has another certificate than the card of oslo" in ping("bergen", "outdated")
        said = ping("bergen", status=0)
        assert "answers in" in said and "Mbit/s up" in said and f"{HOSTILE} (" in said
        ping(HOSTILE, status=0)
        assert oslo.status() == 0
    assert oslo.output.count("only dials out, and has called here") == 2
    assert "has turned away 2 calls at the TLS handshake" in oslo.output


@pytest.mark.slow
def test_sites_train_resume_and_report_with_the_same_line(port):
    def train(epochs):
        with contextlib.ExitStack() as stack:
            line = f"train {TINY} --alpha 0.5 --roster roster --min_nodes 3 --epochs {epochs} --resume"
            started = [
                stack.enter_context(Command(f"{line} --key '{name}.key' --out run{index}", at_home()))
                for index, name in enumerate(names)
            ]
            assert [each.status() for each in started] == [0] * 3, [each.output for each in started]
        return started[2].output

    names = [HOSTILE, "bergen", "oslo"]
    said = train(1)
    assert "oslo of 3 sites" in said and "3 sites, " in said and "s on links" in said
    shutil.rmtree("run0")
    train(2)
    results = [json.loads(Path(f"run{index}/results.json").read_text()) for index in range(3)]
    assert [(each["site"]["name"], each["node_names"], each["steps"]) for each in results] == [
        (n, names, 8) for n in names
    ]
    assert [len(each["history"]) for each in results] == [1, 2, 2]
    assert results[2]["site"]["bytes_by_tag"]["exchange"] > 1.5 * results[1]["site"]["bytes_by_tag"]["exchange"]
    weights = [torch.load(f"run{index}/last.ckpt", weights_only=True)["state_dict"] for index in range(3)]
    torch.testing.assert_close(weights[0], weights[2], rtol=0, atol=0)
    main(["report", "run0", "run2"])
    page = Path("report/report.html").read_text()
    assert "Time on links" in page and "=&lt;b&gt;$x$ [red]Bodø" in page and "<b>$" not in page


@pytest.mark.slow
def test_another_version_or_another_model_is_named_at_both_ends(port):
    line = f"train {TINY} --roster roster --epochs 1 --timeout 200"
    with Command(f"{line} --key oslo.key --out oslo", at_home()) as oslo:
        said = run_command(f"{line} --key bergen.key --out bergen", status=2, prepare=at_home(version="0.0.9"))
        assert f"it has litflock {litflock.__version__}, and this is 0.0.9" in said
        oslo.reaches(lambda: "no link to bergen, because it has litflock 0.0.9" in oslo.output)
        oslo.reaches(lambda: "Site oslo waits for" in oslo.output and "1 of 3 sites are here" in oslo.output)
        with Command(f"{line} --key '{HOSTILE}.key' --out third", at_home()) as third:
            said = run_command(f"{line} --key bergen.key --out bergen --lr 0.5", status=2, prepare=at_home())
            assert [oslo.status(), third.status()] == [0, 0], oslo.output
    difference = "Site bergen differs in optimizer_settings: it has"
    assert difference in said and difference in oslo.output and "'lr': 0.5" in said
