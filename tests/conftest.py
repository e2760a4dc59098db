import os
import signal

# Set before torch loads: tests run side by side, and never reach a network.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["LITFLOCK_OFFLINE"] = "1"
for variable in ("grpc_proxy", "https_proxy", "http_proxy"):
    os.environ.pop(variable, None)
# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from lightning_utilities.core.rank_zero import rank_zero_only  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--change-power-limits", action="store_true", help="Let `gpu` tests set a card's power limit.")


def pytest_configure(config):
    # CUDA reads this once for a whole process, so a run is either on the cards or kept from them.
    if not runs_on_cards(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def runs_on_cards(config):
    return config.option.markexpr.split(" and ")[0] == "gpu" and " or " not in config.option.markexpr


def pytest_runtest_setup(item):
    if mark := item.get_closest_marker("gpu"):
        import torch

        if not runs_on_cards(item.config):
            pytest.skip("runs only under `make test-gpu` or `pytest -m gpu`")
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        if mark.kwargs.get("changes_power_limit") and not item.config.getoption("--change-power-limits"):
            pytest.skip("would change the card's power limit")


@pytest.fixture(autouse=True)
def own_folder_and_environment(tmp_path, tmp_path_factory, monkeypatch):
    """Lightning writes logs to the working folder, and seeds and ranks to the environment."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    # The tests share a cache, so that each kernel is compiled once.
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.getbasetemp() / "cache")
    os.environ["LITFLOCK_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))
    yield
    os.environ.clear()
    os.environ.update(before)
    # A Trainer that was built as another rank would keep every later one from logging.
    rank_zero_only.rank = 0
