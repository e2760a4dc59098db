"""The tutorial as three organisations would follow it: from an installed wheel, on machines that share nothing."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack
from pathlib import Path

import lightning as L
import pytest
import torch
from plain_gossip import QUIET

from litflock.datamodules import NodeDataModule
from litflock.scripts.benchmarks.hosts import can_make_hosts, hosts
from litflock.scripts.cli import main
from litflock.scripts.examples import clinic
from litflock.strategies import GossipStrategy

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
SCRIPT = re.search(r"```python\n(# clinic\.py\n.*?)```", PAGE, re.DOTALL)[1]
NAMES = sorted(clinic.DIAGNOSES)


def test_the_example_has_the_tutorials_script():
    assert Path(clinic.__file__).read_text(encoding="utf-8") == SCRIPT


@pytest.mark.slow
def test_the_example_runs_it_on_one_machine(capsys):
    from litflock.scripts.examples import three_sites

    three_sites.main()
    scores = re.findall(r"^(\w+): ([\d.]+)% over all clinics", capsys.readouterr().out, re.MULTILINE)
    assert (
        [name for name, _ in scores] == NAMES and len({score for _, score in scores}) == 1 and float(scores[0][1]) > 70
    )


def installed_wheel():
    for folder in ("litflock", "common", "callbacks", "datamodules", "lit_models", "scripts", "strategies"):
        shutil.copytree(ROOT / folder, f"source/{folder}", symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, "source")
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", "wheels", "./source"], check=True)
    subprocess.run(
        [*pip, "install", *offline, "--no-compile", "--target", "site", *Path("wheels").iterdir()], check=True
    )
    return Path("site").absolute()


@pytest.mark.slow
@pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")
def test_three_machines_with_one_port_end_with_the_rehearsals_weights():
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(installed_wheel()), sysconfig.get_path("purelib")])}
    with hosts(3) as network, ExitStack() as stack:
        machines = dict(zip(NAMES, network, strict=True))
        for name in NAMES:
            main(["keygen", name, "--out", name, *["--address", f"{machines[name].address}:7443"] * (name == "oslo")])
        for name in NAMES:
            Path(name, "clinic.py").write_text(SCRIPT, encoding="utf-8"), Path(name, "roster").mkdir()
            for other in NAMES:
                shutil.copy(f"{other}/{other}.card", f"{name}/roster")
        sites, ports = [], {name: set() for name in NAMES}
        for name in NAMES:
            # -S keeps the checkout's editable install out of reach.
            sites.append(
                subprocess.Popen(machines[name].command([sys.executable, "-S", "clinic.py", name]), cwd=name, env=env)
            )
            stack.callback(sites[-1].kill)
        while None in (codes := [site.poll() for site in sites]) and not any(codes):
            for name, machine in machines.items():
                listening = subprocess.check_output(machine.command(["ss", "-Htuln"]), text=True)
                ports[name] |= {line.split()[4].rpartition(":")[2] for line in listening.splitlines()}
            time.sleep(0.5)
    assert codes == [0, 0, 0] and ports == {"bergen": set(), "oslo": {"7443"}, "tromso": set()}

    L.seed_everything(0)
    module, data = clinic.Diagnoser(), NodeDataModule([clinic.records(name, 256) for name in NAMES], batch_size=16)
    L.Trainer(strategy=GossipStrategy(nodes=3), accelerator="cpu", devices=1, max_epochs=5, **QUIET).fit(module, data)
    for name in NAMES:
        (file,) = Path(name).rglob("*.ckpt")
        torch.testing.assert_close(torch.load(file)["state_dict"], module.state_dict(), rtol=1e-4, atol=1e-4)
