"""What must hold for each rule that works in rounds: paths, processes, resumes, bytes and refusals."""

import numpy as np
import pytest
import torch
from cuda_stand_in import cuda_stand_in
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import run_ranks
from rule_fixtures import Quadratic, SmallNetwork, fit_quadratic, problem, trainer_for, weights_of
from torch import nn
from torch.utils.data import TensorDataset

from litflock.common.errors import UsageError
from litflock.datamodules.nodes import NodeDataModule
from litflock.strategies import GossipStrategy
from litflock.strategies.gossip.algorithms import build_algorithm
from litflock.strategies.gossip.algorithms.federated import FedAvg

#: The bytes that a client sends in a round.
MODEL = 203 * 8
RULES = {
    "local": 0,
    "fedavg": MODEL,
    "fedprox:mu=0.5": MODEL,
    "scaffold": 2 * MODEL,
    "fedopt": MODEL,
    "diloco": MODEL,
    "noloco": MODEL,
    "diloco:bits=4": 2 * (4 + 64),
    "fedavg:fraction=0.1": 21 * 8,
}
SIZES, STEPS_PER_ROUND, STEPS = (12, 4, 8, 12), 3, 10


def sites():
    inputs = torch.randn(sum(SIZES), 6, generator=torch.Generator().manual_seed(1), dtype=torch.float64).split(SIZES)
    return NodeDataModule([TensorDataset(x, torch.full([len(x)], i % 3)) for i, x in enumerate(inputs)], batch_size=4)


def fit(rule, *, module=None, devices=1, resume=None, save=None, **options):
    options = {"fuse": True, "local_steps": STEPS_PER_ROUND, **options}
    strategy = GossipStrategy(len(SIZES), algorithm=rule, seed=0, **options)
    checkpoints = ModelCheckpoint(save, "{step}", save_top_k=-1, every_n_train_steps=4)
    saving = {"enable_checkpointing": True, "callbacks": checkpoints} if save else {}
    trainer = trainer_for(strategy, max_steps=STEPS, devices=devices, **saving)
    trainer.fit(module or SmallNetwork(0.5, bias_lr=0.02), sites(), ckpt_path=resume)
    assert strategy.fused == options["fuse"]
    return strategy


def outcome(strategy):
    return weights_of(strategy), strategy.bytes_sent


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Each rule on one process: its weights, its bytes and a checkpoint from the middle of its second round."""
    folders = {rule: tmp_path_factory.mktemp("rule") for rule in RULES}
    return {rule: (*outcome(fit(rule, save=folder)), folder / "step=4.ckpt") for rule, folder in folders.items()}


@pytest.mark.parametrize("rule", RULES)
def test_fused_equals_looped_and_a_resume_in_mid_round_gives_the_same_bits(rule, alone):
    weights, counts, checkpoint = alone[rule]
    assert counts == [STEPS // STEPS_PER_ROUND * RULES[rule]] * len(SIZES)
    torch.testing.assert_close(weights_of(fit(rule, fuse=False)), weights, atol=1e-12, rtol=0)
    resumed, resumed_counts = outcome(fit(rule, resume=checkpoint))
    assert torch.equal(resumed, weights) and resumed_counts == counts


@pytest.mark.slow
def test_several_processes_give_the_same_and_resume_from_one(alone):
    def job(checkpoints):
        return {
            rule: [outcome(fit(rule, devices=3, resume=each)) for each in (None, checkpoints[rule])] for rule in RULES
        }

    found = run_ranks(job, 3, {rule: alone[rule][2] for rule in RULES})[0]
    for rule in RULES:
        for weights, counts in found[rule]:
            torch.testing.assert_close(weights, alone[rule][0], atol=1e-12, rtol=0, msg=rule)
            assert counts == alone[rule][1], rule


class Normalized(SmallNetwork):
    def __init__(self):
        super().__init__()
        self.network[1] = nn.BatchNorm1d(20)
        self.register_buffer("table", torch.linspace(-1e9, 1, 50))


def test_the_server_averages_statistics_by_sample_count_and_leaves_constants_alone():
    def means(strategy):
        return np.array([strategy.node_state_dict(node)["network.1.running_mean"] for node in range(len(SIZES))])

    options = {"local_steps": STEPS, "fuse": False}
    apart = means(fit("local", module=Normalized(), **options))
    strategy = fit("fedavg", module=Normalized(), message_dtype="float16", final_rounds=3, **options)
    np.testing.assert_allclose(means(strategy), [np.average(apart, 0, SIZES)] * len(SIZES), atol=1e-12)
    torch.testing.assert_close(strategy.node_state_dict(1)["table"], Normalized().table.double(), atol=0, rtol=1e-15)
    assert strategy.bytes_sent[0] == 203 * 2 + (2 * 20 + 50) * 8 and not any(strategy.bytes_sent_final)


def test_error_feedback_lets_the_coarsest_code_find_the_optimum():
    h, c, x0 = problem(4, size=10)

    def error(**options):
        rule, module = FedAvg(**options), Quadratic(x0, np.linspace(0.15, 0, 120).tolist())
        fit_quadratic(h, c, module, algorithm=rule, local_steps=2, fuse=False)
        return np.linalg.norm(module.x.detach().numpy() - (h * c).sum(0) / h.sum(0))

    assert error(fraction=0.2) < error(fraction=0.2, error_feedback=False) / 4


@pytest.mark.parametrize("rule", RULES)
def test_a_single_node_and_a_round_at_a_learning_rate_of_zero_do_no_harm(rule):
    h, c, x0 = problem(1)
    strategy = fit_quadratic(h, c, Quadratic(x0, [0, 0, 0.1, 0, 0.1]), algorithm=rule, local_steps=2, final_rounds=2)
    assert (h * (weights_of(strategy).numpy() - c) ** 2).sum() < (h * (x0 - c) ** 2).sum()


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        *((rule, {}, "makes no sense with local_steps=1") for rule in ("fedprox", "scaffold", "diloco", "noloco")),
        ("fedavg", {"graph": "ring:drop_nodes=0.5"}, "use participation"),
        ("noloco", {"graph": "ring:drop_links=0.5", "local_steps": 2}, "does not use the graph"),
        ("fedavg", {"averaging_rate": 0.5}, "no averaging rate"),
    ],
)
def test_what_would_have_no_effect_is_refused(rule, options, message):
    h, c, x0 = problem(4)
    with pytest.raises(UsageError, match=message):
        fit_quadratic(h, c, Quadratic(x0, [0.1]), algorithm=rule, **options)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("fedavg:weighted=maybe", "true or false"),
        ("fedavg:mu=1", "no option 'mu'"),
        ("fedprox:mu=-1", "mu must be"),
        ("scaffold:bits=8", "no option 'bits'"),
        ("fedopt:optimizer=yoga", "Did you mean 'yogi'"),
        ("fedopt:tau=0", "tau must be"),
        ("diloco:outer_momentum=1", "outer_momentum must be"),
        ("noloco:gamma=0", "gamma must be"),
    ],
)
def test_a_wrong_option_is_refused(rule, message):
    with pytest.raises(UsageError, match=message):
        build_algorithm(rule)


@pytest.mark.parametrize("rule", ["scaffold", "fedopt:bits=4", "noloco"])
def test_a_card_gives_what_the_cpu_does(rule):
    options = {"local_steps": 2, "final_rounds": 1, "fuse": False, "algorithm": rule, "seed": 0}
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    found = []
    with cuda_stand_in():
        for accelerator in ("cpu", "cuda"):
            strategy = GossipStrategy(len(SIZES), **options)
            trainer = Trainer(
                strategy=strategy, accelerator=accelerator, devices=1, precision="64-true", max_steps=3, **quiet
            )
            trainer.fit(Normalized(), sites())
            found.append(weights_of(strategy))
    torch.testing.assert_close(*found)


def test_the_server_sends_each_client_its_reply_and_the_record_survives_a_resume(alone):
    for rule, models in {"fedavg:fraction=0.1": 1, "scaffold": 2, "noloco": 0}.items():
        whole, resumed = fit(rule), fit(rule, resume=alone[rule][2])
        assert whole.bytes_sent_by_server == STEPS // STEPS_PER_ROUND * len(SIZES) * models * MODEL
        assert resumed.traffic == whole.traffic
