"""The script behind `make test-lightning`, on a small archive that is laid out as Lightning's is."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

def test_trains():
    Trainer(fast_dev_run=True).fit(BoringModel())

def test_broken():
    assert False

def test_none_optimizer():
    model = BoringModel()
    model.configure_optimizers = lambda: None
    Trainer(fast_dev_run=True).fit(model)

def test_strategy():
    assert type(Trainer().strategy).__name__ == "SingleDeviceStrategy"
"""


@pytest.mark.slow
def test_it_tells_expected_differences_from_others_and_from_broken_tests():
    loops = Path("source/lightning-2/tests/tests_pytorch/loops")
    loops.mkdir(parents=True)
    (loops / "test_training_loop.py").write_text(SUITE)
    command = [sys.executable, Path(__file__).with_name("run.py"), shutil.make_archive("lightning", "gztar", "source")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "test_strategy: NOT EXPECTED" in done.stdout
    assert "Of 4 tests, 1 pass under gossip, 1 fail without it, 1 differ as expected, and 1 differ" in done.stdout
