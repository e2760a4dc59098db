import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from image_files import write_fashion_mnist

from litflock.common.errors import UsageError
from litflock.datamodules import FashionMNISTDataModule, fashion_mnist
from litflock.scripts import demo

#: As on a fresh machine, it knows no package until it has fetched lists of its own.
APT = """#!/bin/sh
case "$*" in
  *Lists=*update) touch updated ;;
  *Lists=*"download dataset-fashion-mnist") test -e updated && cp "{package}" . ;;
  *) exit 100 ;;
esac
"""


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path, monkeypatch):
    """No system copy, a download that fails, and an apt that has nothing."""

    def fail(*_, **__):
        raise UsageError("Fashion-MNIST was not downloaded.")

    monkeypatch.setattr(fashion_mnist, "SYSTEM_COPY", tmp_path / "system")
    monkeypatch.setattr(fashion_mnist, "fetch", fail)
    monkeypatch.delenv("LITFLOCK_OFFLINE", raising=False)
    Path("bin").mkdir()
    Path("bin/apt-get").write_text(APT.format(package=tmp_path / "fashion.deb"))
    Path("bin/apt-get").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("place", ["data", "system"])
def test_files_that_are_there_are_used(place):
    write_fashion_mnist(Path(place))
    assert demo.find_fashion_mnist()


@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="needs dpkg-deb")
def test_debians_package_is_unpacked_where_the_download_fails(monkeypatch):
    write_fashion_mnist(Path("package/usr/share/datasets/fashion-mnist"))
    Path("package/DEBIAN").mkdir()
    Path("package/DEBIAN").chmod(0o755)
    Path("package/DEBIAN/control").write_text("Package: dataset-fashion-mnist\nVersion: 1\nArchitecture: all\n")
    subprocess.run(["dpkg-deb", "--build", "package", "fashion.deb"], check=True, capture_output=True)
    monkeypatch.setenv("LITFLOCK_OFFLINE", "1")
    assert not demo.find_fashion_mnist()
    monkeypatch.delenv("LITFLOCK_OFFLINE")
    assert demo.find_fashion_mnist()
    assert len(FashionMNISTDataModule("data").train_labels) == 20


def test_without_any_copy_it_runs_on_generated_data_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(demo, "GENERATED", "synthetic:train_size=32,val_size=10")
    demo.main(["--epochs", "1"])
    assert "GENERATED data" in capsys.readouterr().out.splitlines()[-1]
    out = Path("runs/demo-on-generated-data")
    results = json.loads((out / "results.json").read_text())
    assert len(results["node_accuracy"]) == 16
    assert (results["config"]["algorithm"], results["config"]["graph"], results["fused"]) == ("auto", "ring", True)
    assert "synthetic" in (out / "report.html").read_text()
