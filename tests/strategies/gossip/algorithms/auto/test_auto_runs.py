"""What `auto` chooses and says, what it sends, and that neither processes nor a resume change its result."""

import copy
import logging
import math

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pooled_problems import Model, fit, mlp, node_losses, one_class_sites, pooled_loss
from ranks import run_ranks
from rule_fixtures import weights_of
from torch import nn, optim
from torch.utils.data import TensorDataset

from litflock.common.errors import UsageError
from litflock.strategies.gossip.algorithms import build_algorithm

UNBALANCED = 0.8 * np.eye(4) + 0.2 * np.tile([[0.1], [0.2], [0.3], [0.4]], 4)


def adamw(module):
    return optim.AdamW(module.parameters(), 0.01)


def run_with_everything(graph, **options):
    """AdamW, BatchNorm, clipping, accumulation and sites of unequal size."""
    sites = one_class_sites(5, 24)
    sites[1] = TensorDataset(*sites[1][:16])
    options = {"max_epochs": 4, "gradient_clip_val": 0.1, "accumulate_grad_batches": 2, **options}
    return fit(Model(mlp(batch_norm=True), adamw), sites, strategy={"graph": graph}, **options)


@pytest.mark.slow
@pytest.mark.parametrize("graph", ["ring", "exponential"])
def test_several_processes_and_a_resume_give_the_same(graph, tmp_path):
    saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = run_with_everything(graph, enable_checkpointing=True, callbacks=saving)
    assert whole.algorithm.choice.site_weights
    for epoch in (0, 2):
        resumed = run_with_everything(graph, resume=tmp_path / f"epoch={epoch}.ckpt")
        assert torch.equal(weights_of(resumed), weights_of(whole)) and resumed.bytes_sent == whole.bytes_sent

    def on_two_processes():
        return weights_of(run_with_everything(graph, devices=2))

    apart = run_ranks(on_two_processes, 2)[0]
    torch.testing.assert_close(apart, weights_of(whole), rtol=0, atol=1e-9)
    longer = run_with_everything(graph, resume=tmp_path / "epoch=0.ckpt", max_epochs=5)
    assert longer.algorithm.choice == whole.algorithm.choice


def test_news_travels_one_link_a_step():
    def changed_nodes(steps):
        sites = one_class_sites(9, 4 * steps)
        other = [TensorDataset(sites[0].tensors[0] + 1, sites[0].tensors[1]), *sites[1:]]
        runs = (fit(Model(mlp(), adamw), each, gradient_clip_val=0.1) for each in (sites, other))
        return set(torch.ne(*map(weights_of, runs)).any(dim=1).nonzero().flatten().tolist())

    assert {0} < changed_nodes(1) <= {8, 0, 1} and changed_nodes(3) <= {6, 7, 8, 0, 1, 2, 3}


@pytest.mark.parametrize("graph", ["ring", "torus"])
def test_the_busiest_node_sends_little_more_than_under_dsgd(graph):
    def sent(rule):
        network = nn.Sequential(nn.Linear(6, 400), nn.BatchNorm1d(400), nn.Linear(400, 60)).double()
        module, sites = Model(network, adamw), one_class_sites(9, 16)
        return max(fit(module, sites, rule, strategy={"graph": graph}, gradient_clip_val=1.0).bytes_sent)

    # Values have eight bytes here. The second moment's one byte a value makes it 0.125 more in float32.
    assert sent("auto") / sent("dsgd") < 1.35 - 0.125


def test_one_line_says_what_was_chosen(caplog, monkeypatch):
    for name in ("lightning", "lightning.pytorch"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    with caplog.at_level(logging.INFO, "lightning.pytorch"):
        fit(Model(nn.Sequential(mlp(), nn.Linear(4, 9), nn.Linear(9, 9)).double(), adamw), one_class_sites(16, 4))
    assert {line for line in caplog.messages if "auto chose" in line} == {
        "auto chose relay for AdamW on the ring of 16, since hops is set, with a gain of 5.38 for its delay, damped "
        "momentum, a brake on the sharpest directions, a shared second moment. An exchange takes one hop, and a model "
        "has 2.2 kB."
    }


class Manual(Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, index))
        optimizer.step()


UNCORRECTED = [
    (Model(mlp(), lambda m: optim.Adadelta(m.parameters())), {}, "relay", "it does not know Adadelta"),
    (Manual(mlp(), adamw), {}, "relay", "steps its optimizers itself"),
    (Model(mlp(), adamw), {"graph": "directed-ring:drop_links=0.6"}, "push-sum", "directed or changes"),
    (Model(mlp(), adamw), {"graph": UNBALANCED}, "push-sum", "directed or changes"),
    (Model(mlp(batch_norm=True), adamw), {"local_steps": 2}, "relay", "2 local steps"),
]


@pytest.mark.parametrize(("module", "strategy", "rule", "cause"), UNCORRECTED)
def test_one_hop_refuses_what_it_cannot_correct(module, strategy, rule, cause):
    with pytest.raises(UsageError, match=f"{cause}.* leave out hops=1"):
        fit(copy.deepcopy(module), one_class_sites(4, 8), "auto:hops=1", strategy=strategy)


@pytest.mark.parametrize(("module", "strategy", "rule", "cause"), UNCORRECTED)
def test_on_a_rule_that_is_named_it_takes_those_runs_and_beats_that_rule(module, strategy, rule, cause):
    sites = one_class_sites(4, 160)
    ours, plain = (
        node_losses(fit(copy.deepcopy(module), sites, name, strategy=strategy), module, sites).max()
        for name in (f"auto:rule={rule}", rule)
    )
    assert ours < min(pooled_loss(module, sites), plain)


def test_a_step_hook_that_comes_after_the_choice_to_relay_is_refused():
    class Hooked(Model):
        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(lambda *_: None)

    with pytest.raises(UsageError, match="has hooks on its step"):
        fit(Hooked(mlp(), adamw), one_class_sites(4, 8))


def test_one_hop_takes_the_ring_where_no_graph_is_named():
    unnamed, ring = (
        fit(Model(mlp(), adamw), one_class_sites(5, 8), "auto:hops=1", strategy={"graph": graph})
        for graph in (None, "ring")
    )
    assert unnamed.algorithm.choice.rule == "relay" and torch.equal(weights_of(unnamed), weights_of(ring))


def test_compressed_messages_learn_nearly_the_same():
    sites, module = one_class_sites(6, 240), Model(mlp(), adamw, steps=60)
    plain, lean, uncorrected = (fit(copy.deepcopy(module), sites, rule) for rule in ("auto", "auto:bits=4", "relay"))
    losses = [node_losses(each, module, sites).mean() for each in (lean, plain, uncorrected)]
    assert losses[0] < losses[1] + 0.02 and losses[2] > losses[1] + 0.2
    # The statistics are the same in both. A block of 128 values takes 64 bytes and a scale, in each of 60 steps.
    values = sum(each.numel() for each in module.parameters())
    saved = 8 * values - math.ceil(values / 128) * (64 + 4)
    assert max(plain.bytes_sent) - max(lean.bytes_sent) == 60 * 2 * saved


@pytest.mark.parametrize(
    ("rule", "graph", "message"),
    [
        ("auto:hops=2", "ring", "hops must be 1"),
        ("auto:reference_rows=1", "ring", "reference_rows must be a whole number"),
        ("auto:gain=2", "ring", "true or false"),
        ("auto:rule=gut", "ring", "Choose from"),
        ("auto:rule=relay", "base-k", "time-varying"),
        ("auto:bits=4,rule=dsgd", "directed-ring", "compresses only what it relays"),
    ],
)
def test_what_has_no_meaning_is_refused(rule, graph, message):
    with pytest.raises(UsageError, match=message):
        fit(Model(mlp(), adamw), one_class_sites(4, 4), build_algorithm(rule), strategy={"graph": graph})
