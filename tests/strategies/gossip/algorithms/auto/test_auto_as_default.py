"""`auto` is the default rule, so it takes every run that plain gossip takes."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Trainer
from plain_gossip import QUIET
from pooled_problems import InOrder, Model, fit, mlp, node_losses, one_class_sites, pooled_loss
from rule_fixtures import Quadratic, fit_quadratic, problem, weights_of
from torch import optim

from litflock.common.errors import UsageError
from litflock.strategies import GossipStrategy

#: Late or narrow messages on a slow directed graph are refused, unless the rule is named.
MIXING = "auto:rule=dsgd"
ABSENT = {"faults": "nodes=[1],start=3,end=8"}
LATE = {"faults": "nodes=[1],start=3,end=8,late=0.3", "max_staleness": 1}
ALONE = {"faults": "nodes=[0,1,2],start=3,end=8", "min_nodes": 1}


def adamw(module):
    return optim.AdamW(module.parameters(), 0.02)


class TwoOptimizers(Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def configure_optimizers(self):
        return optim.Adam(self.network[:2].parameters(), 0.02), optim.SGD(self.network[2:].parameters(), 0.1)

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            optimizer.step()


@pytest.mark.parametrize(
    ("kind", "nodes", "precision", "strategy"),
    [
        (Model, 4, "64-true", {"averaging_rate": 0.5, "local_steps": 2, **LATE}),
        (Model, 4, "64-true", {"graph": "full", "averaging_rate": 0.5, "mix_buffers": True}),
        (Model, 4, "64-true", {"algorithm": MIXING, "graph": "directed-ring", "message_dtype": "float16", **LATE}),
        (Model, 4, "64-true", {"graph": "base-k", "local_steps": 3, "mix_buffers": True, **ABSENT}),
        (Model, 4, "64-true", {"graph": "ring:drop_links=0.2", "message_dtype": "bfloat16", **ABSENT}),
        (Model, 4, "64-true", {"message_dtype": "float32", "local_steps": 2, "mix_buffers": True, **LATE}),
        (Model, 4, "64-true", {"message_dtype": "float16", **ALONE}),
        (Model, 4, "64-true", {"graph": "full", **ALONE}),
        (Model, 4, "bf16-true", {"mix_buffers": True, **LATE}),
        (Model, 4, "bf16-true", {"algorithm": MIXING, "graph": "directed-ring", **LATE}),
        (Model, 1, "64-true", {"message_dtype": "float16", "on_failure": "continue", "max_staleness": 1}),
        (
            TwoOptimizers,
            4,
            "64-true",
            {"algorithm": "auto:rule=relay", "message_dtype": "float16", "local_steps": 2, **LATE},
        ),
        (TwoOptimizers, 4, "bf16-true", {"graph": "one-peer-exponential", **ABSENT}),
    ],
)
def test_it_learns_under_any_mix_of_options(kind, nodes, precision, strategy):
    sites = one_class_sites(4, 8 * 30, is_mixed=True)[:nodes]
    start, module = Model(mlp(batch_norm=True), adamw), kind(mlp(batch_norm=True), adamw)
    gossip = GossipStrategy(nodes, **{"graph": "ring", "algorithm": "auto", "final_rounds": 3, "seed": 0, **strategy})
    trainer = Trainer(strategy=gossip, accelerator="cpu", devices=1, precision=precision, max_epochs=1, **QUIET)
    trainer.fit(module, InOrder(sites, batch_size=8))
    # Half-way from the start to what any model can reach.
    assert node_losses(gossip, start, sites).max() < (pooled_loss(start, sites) + 0.5) / 2


def test_an_averaging_rate_is_applied_as_under_dsgd_and_refused_at_one_hop():
    def weights(rule):
        h, c, x0 = problem(6)
        return weights_of(
            fit_quadratic(h, c, Quadratic(x0, [0.1] * 5), algorithm=rule, graph="ring", averaging_rate=0.5)
        )

    torch.testing.assert_close(weights("auto"), weights("dsgd"), rtol=0, atol=1e-12)
    with pytest.raises(UsageError, match="Leave averaging_rate at 1"):
        weights("auto:hops=1")


@pytest.mark.parametrize("optimizer", [partial(optim.SGD, momentum=0.5), partial(optim.AdamW, weight_decay=0.1)])
def test_a_rate_that_each_node_sets_for_itself_is_that_node_s(optimizer):
    class OwnRates(Model):
        def training_step(self, batch, index):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * (1 + int(batch[1][0]))
            return super().training_step(batch, index)

    def weights(rule, **strategy):
        module = OwnRates(mlp(), lambda m: optimizer([{"params": each.parameters()} for each in m.network[::2]], 0.01))
        return weights_of(fit(module, one_class_sites(4, 24), rule, strategy=strategy))

    torch.testing.assert_close(weights("auto:rule=dsgd,second_moment=false"), weights("dsgd"), rtol=0, atol=1e-12)
    assert weights("auto", **LATE).isfinite().all()
