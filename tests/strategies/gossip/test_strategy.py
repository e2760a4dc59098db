"""Settings, launches by SLURM, and the private parts of Lightning that the strategy leans on."""

import inspect
import os

import lightning as L
import pytest
from lightning.pytorch.cli import LightningCLI
from plain_gossip import QUIET, Classifier, PlainGossip, assert_close, gossip, node_states, trainer_for
from ranks import run_ranks

from litflock.common.errors import UsageError
from litflock.strategies import GUT, GossipStrategy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": "rign"}, "Did you mean 'ring'"),
        ({"algorithm": "gtu"}, "'gtu'"),
        ({"graph": "petersen"}, "10 nodes"),
        ({"nodes": 0}, "nodes"),
        ({"nodes": 1}, "2 processes are more than the 1 nodes"),
        ({"final_rounds": -1}, "final_rounds"),
        ({"averaging_rate": 0}, "averaging_rate"),
        ({"local_steps": 0}, "local_steps"),
        ({"fuse": "maybe"}, "fuse"),
        ({"message_dtype": "int4"}, "message_dtype"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_wrong_settings_are_refused_before_any_process_starts(options, message):
    with pytest.raises(UsageError, match=message):
        trainer_for(2, options)


def test_an_unstable_scaling_is_refused_before_the_first_step():
    with pytest.raises(UsageError, match="unstable"):
        gossip(Classifier(), strategy={"algorithm": GUT(scaling=0.9)})


def test_a_users_own_cli_builds_it_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["cli"])
    (tmp_path / "run.yaml").write_text(
        """
trainer:
  devices: 1
  strategy:
    class_path: litflock.strategies.GossipStrategy
    init_args:
      nodes: 9
      graph: torus
      timeout: 60
      algorithm: {class_path: litflock.strategies.GUT, init_args: {scaling: 0.05}}
"""
    )
    cli = LightningCLI(L.LightningModule, args=["--config", "run.yaml"], run=False, trainer_defaults=QUIET)
    strategy = cli.trainer.strategy
    assert isinstance(strategy, GossipStrategy)
    assert (strategy.nodes, strategy.topology.name, strategy.algorithm.scaling) == (9, "torus", 0.05)


def train_as_slurm_task():
    rank = os.environ.pop("RANK")
    for name in ("TORCHELASTIC_RUN_ID", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    os.environ.update(SLURM_NTASKS="2", SLURM_NNODES="2", SLURM_NTASKS_PER_NODE="1", SLURM_JOB_NAME="gossip")
    os.environ.update(SLURM_PROCID=rank, SLURM_NODEID=rank, SLURM_LOCALID="0", SLURM_JOB_ID="1")
    trainer = gossip(Classifier(), num_nodes=2)
    return type(trainer.strategy.cluster_environment).__name__, node_states(trainer)


def test_two_hosts_with_slurms_environment():
    for environment, states in run_ranks(train_as_slurm_task, 2):
        assert environment == "SLURMEnvironment"
        assert_close(states, PlainGossip(Classifier()).run().states)


def test_lightning_still_calls_what_we_replace():
    """Replacing an attribute that Lightning no longer reads would fail silently. Private reads fail loudly."""
    trainer = L.Trainer(**QUIET)
    epoch_loop = type(trainer.fit_loop.epoch_loop)
    for caller, name in [
        (epoch_loop.advance, "self._broadcast_sigterm_tensor()"),
        (epoch_loop.advance, "lightning_module._on_before_batch_transfer("),
        (type(trainer.fit_loop).restarting.fset, "self._iteration_based_training()"),
        (trainer.fit_loop.on_advance_end, "update_plateau_schedulers=not self.restarting"),
        (trainer._signal_connector.register_signal_handlers, "self._sigterm_notifier_fn"),
        (trainer._data_connector._requires_distributed_sampler, "_accelerator_connector.use_distributed_sampler"),
        (trainer._logger_connector.log_metrics, "epoch_loop._batches_that_stepped"),
        (trainer._accelerator_connector._lazy_init_strategy, "strategy._configure_launcher()"),
        (L.pytorch.strategies.Strategy.setup, "self._setup_model("),
    ]:
        assert name in inspect.getsource(caller)
