import os
import re
import time
from functools import partial
from types import SimpleNamespace

import lightning.pytorch as L
import networkx as nx
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pooled_problems import InOrder, Model, fit_pooled, one_class_sites, pooled_loss
from private_modules import Private, quiet_opacus
from private_modules import sites as private_sites
from ranks import run_ranks
from real_sites import run_sites, site_trainer
from rule_fixtures import trainer_for, weights_of
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from litflock.common.errors import UsageError
from litflock.strategies import DivergedError, FaultSchedule, GossipStrategy
from litflock.strategies.gossip.adapter import advice
from litflock.strategies.gossip.algorithms.auto.budget import code
from litflock.strategies.gossip.algorithms.auto.budget.rule import BudgetedGradient

BUDGET, LATE = "auto:budget=0.02", "auto:budget=0.02,delay=1"
OPTIMIZERS = {
    "SGD": lambda module: torch.optim.SGD(module.parameters(), 0.02, momentum=0.9),
    "Adam": lambda module: torch.optim.Adam(module.parameters(), 0.003),
}


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, 130), *middle, nn.Tanh(), nn.Linear(130, 33), nn.Tanh(), nn.Linear(33, 4)
    ).double()


def model(*middle, optimizer="Adam", kind=Model):
    return kind(network(*middle), OPTIMIZERS[optimizer])


def fit(module, sites, algorithm=BUDGET, strategy=None, resume=None, **options):
    gossip = GossipStrategy(len(sites), algorithm=algorithm, seed=0, **(strategy or {}))
    trainer_for(gossip, **{"max_epochs": 1, **options}).fit(module, InOrder(sites, batch_size=4), ckpt_path=resume)
    return gossip


def flat(module):
    return torch.cat([each.detach().flatten() for each in module.parameters()])


class Ledger(L.Callback):
    def __init__(self):
        self.sent = []

    def on_train_batch_end(self, trainer, *_):
        self.sent.append(int(trainer.strategy._fit.rule.links.bytes_sent.max()))


@pytest.mark.parametrize(("optimizer", "algorithm"), [("SGD", BUDGET), ("Adam", BUDGET), ("Adam", LATE)])
def test_skewed_sites_end_near_pooled_training_and_never_pass_the_budget(optimizer, algorithm):
    sites, ours, ledger = one_class_sites(4, 200), model(optimizer=optimizer), Ledger()
    start = flat(ours)
    fit(ours, sites, algorithm, callbacks=[ledger])
    plain = fit_pooled(model(optimizer=optimizer), sites)
    assert pooled_loss(ours, sites) == pytest.approx(pooled_loss(plain, sites), abs=0.02)
    for steps, sent in enumerate(ledger.sent, 1):
        assert sent <= 0.02 * steps * 1.5 * start.nbytes
    assert sent > 0.99 * 0.02 * steps * 1.5 * start.nbytes


def test_no_layer_is_starved_because_its_first_turn_comes_late(monkeypatch):
    monkeypatch.setattr(code, "_LONGEST_WINDOW", 1)
    start, ours = model(optimizer="SGD"), model(optimizer="SGD")
    fit(ours, one_class_sites(4, 32))
    assert all((new != old).all() for new, old in zip(ours.parameters(), start.parameters(), strict=True))


class Linear(L.LightningModule):
    """The gradient is the batch itself, so plain SGD ends at minus the sum of all that was applied."""

    def __init__(self):
        super().__init__()
        self.matrix, self.sometimes = (nn.Parameter(torch.zeros(40, 50, dtype=torch.float64)) for _ in range(2))
        self.never = nn.Parameter(torch.zeros(3, dtype=torch.float64))

    def training_step(self, batch, index):
        weights = self.matrix + self.sometimes if index % 2 == 0 and batch[1][0] == 0 else self.matrix
        return (weights * batch[0].mean(0)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": [self.matrix, self.sometimes]}, {"params": self.never}], 1.0)


@pytest.mark.parametrize(("delay", "graph"), [(0, None), (1, "star")])
def test_every_later_gradient_arrives_in_the_end_and_sites_count_by_their_samples(delay, graph):
    generator, counts = torch.Generator().manual_seed(0), (800, 400, 400)
    gradients = torch.randn(3, 16, 40, 50, generator=generator, dtype=torch.float64)
    # While the bases are learnt, what is left over is dropped.
    gradients[:, :10] = 0
    rows = [torch.cat([own.repeat_interleave(4, 0), own.new_zeros(800, 40, 50)]) for own in gradients]
    sites = [
        Subset(TensorDataset(each, torch.full([len(each)], node)), range(count))
        for node, (each, count) in enumerate(zip(rows, counts, strict=True))
    ]
    fit(module := Linear(), sites, f"auto:budget=0.08,delay={delay}", {"graph": graph}, max_steps=99)
    expected = torch.einsum("n,nsij->ij", gradients.new_tensor([0.5, 0.25, 0.25]), gradients)
    torch.testing.assert_close(module.matrix.detach(), -expected, rtol=0, atol=0.01)
    torch.testing.assert_close(module.sometimes.detach(), -gradients[0, ::2].sum(0) / 2, rtol=0, atol=0.01)
    assert not module.never.any()


@pytest.mark.parametrize("middle", [(), (nn.BatchNorm1d(130),)])
def test_a_budget_that_cannot_be_met_is_refused_with_one_that_can(middle):
    sites, rule = one_class_sites(4, 40), "auto:reference_batch=false,budget={}".format
    with pytest.raises(UsageError, match=r"0\.0001 cannot be met") as refusal:
        fit(model(*middle), sites, rule(0.0001))
    least = float(re.search(r"budget=([\d.]+\d)", str(refusal.value))[1])
    with pytest.raises(UsageError, match="cannot be met"):
        fit(model(*middle), sites, rule(least * 0.9))
    fit(module := model(*middle), sites, rule(least), callbacks=[ledger := Ledger()])
    assert not torch.equal(flat(module), flat(model(*middle)))
    assert all(sent <= least * steps * 1.5 * flat(module).nbytes for steps, sent in enumerate(ledger.sent, 1))


@pytest.mark.parametrize(
    ("algorithm", "options", "words"),
    [
        *((f"auto:budget={each}", {}, "share above 0 and at most 1") for each in (0, -1, 2, "2%", "nan", "true")),
        ("auto:delay=1", {}, "needs a budget"),
        (f"{BUDGET},delay=2", {}, "0 or 1 step"),
        (f"{BUDGET},hops=1", {}, "hops is set"),
        (BUDGET, {"local_steps": 2}, "local_steps is set"),
        (BUDGET, {"graph": "ring"}, "'ring' has none"),
    ],
)
def test_what_does_not_go_with_a_budget_is_refused(algorithm, options, words):
    with pytest.raises(UsageError, match=words):
        fit(model(), one_class_sites(4, 8), algorithm, options)


def test_manual_optimization_is_refused():
    (module := model()).automatic_optimization = False
    with pytest.raises(UsageError, match="manual optimization throws a gradient away"):
        fit(module, one_class_sites(4, 8))


def test_an_optimizer_that_asks_for_several_gradients_a_step_is_refused():
    with pytest.raises(UsageError, match="second gradient within its step"):
        fit(Model(network(), lambda module: torch.optim.LBFGS(module.parameters())), one_class_sites(4, 8))


@pytest.mark.parametrize(
    ("algorithm", "middle", "options"),
    [
        (BUDGET, (), {}),
        (LATE, (), {"accumulate_grad_batches": 2}),
        ("auto:budget=0.2,reference_batch=false", (nn.BatchNorm1d(130),), {}),
        ("auto:budget=0.05", (nn.BatchNorm1d(130),), {}),
    ],
)
def test_a_resume_gives_the_same_bits(algorithm, middle, options, tmp_path):
    sites, saver = one_class_sites(3, 120), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
    whole = fit(model(*middle), sites, algorithm, callbacks=[saver], enable_checkpointing=True, **options)
    resumed = fit(model(*middle), sites, algorithm, resume=tmp_path / "step=7.ckpt", **options)
    assert torch.equal(weights_of(resumed), weights_of(whole)) and resumed.bytes_sent == whole.bytes_sent
    with pytest.raises(UsageError, match="budget"):
        fit(model(*middle), sites, "auto:budget=0.5", resume=tmp_path / "step=7.ckpt", **options)


@pytest.mark.parametrize("algorithm", [BUDGET, LATE])
def test_a_site_that_leaves_and_returns_costs_no_more_than_without_a_budget(algorithm):
    sites, faults = one_class_sites(4, 240), {"faults": FaultSchedule(nodes=[1], start=11, end=30)}
    ours, plain = model(optimizer="SGD"), model(optimizer="SGD")
    weights = weights_of(fit(ours, sites, algorithm, faults))
    fit(plain, sites, "auto", faults)
    assert (weights == weights[0]).all()
    assert pooled_loss(ours, sites) == pytest.approx(pooled_loss(plain, sites), abs=0.02)


class Spoilt(Model):
    def training_step(self, batch, index):
        return super().training_step(batch, index) * (torch.nan if index == 2 and batch[1][0] == 1 else 1)

    def on_after_backward(self):
        """With this hook the gradient is pooled before it is checked."""


@pytest.mark.parametrize("algorithm", [BUDGET, LATE])
def test_a_gradient_that_is_not_finite_stops_the_run(algorithm):
    with pytest.raises(DivergedError):
        fit(model(kind=Spoilt), one_class_sites(4, 24), algorithm)


class Pushed(Model):
    def on_train_batch_end(self, outputs, batch, index):
        if index == 0:
            self.network[0].bias.data.add_(float(batch[1][0]))


def test_nodes_that_a_hook_has_set_apart_save_up_for_their_mean():
    with pytest.warns(UserWarning, match="save half of the budget"):
        strategy = fit(module := model(kind=Pushed), one_class_sites(4, 100), "auto:budget=0.2")
    weights = weights_of(strategy)
    assert (weights == weights[0]).all() and max(strategy.bytes_sent) <= 0.2 * 25 * 1.5 * flat(module).nbytes


@quiet_opacus
def test_under_opacus_only_the_released_gradient_is_coded(monkeypatch):
    norms, add = [], code.Code.add

    def watched(self, step, part, gradients, shares):
        norms.extend(torch.cat(list(gradients), 1).norm(dim=1).tolist())
        add(self, step, part, gradients, shares)

    monkeypatch.setattr(code.Code, "add", watched)
    strategy = GossipStrategy(3, algorithm="auto:budget=0.2")
    trainer_for(strategy, max_epochs=1).fit(Private(max_grad_norm=0.001), private_sites([16, 16, 16]))
    assert len(norms) >= 6 and 0 < max(norms) <= 0.001


class Uneven(Model):
    """One site skips a batch, and a layer's gradient comes in two goes, of which the second is late."""

    def training_step(self, batch, index):
        if index == 3 and batch[1][0] == 1:
            return None
        shared = partial(torch.utils.checkpoint.checkpoint, self.again, use_reentrant=True)
        return self.loss_of(self.network(shared(batch[0].requires_grad_())), batch[1])

    def again(self, inputs):
        return inputs + self.network[-1].weight[0, :6]


def on_processes(devices):
    code._SIZE_FOR_PARTS, code._CUTS = 0, (0.1, 0.95)
    early, pool_early, results = [], BudgetedGradient.pool_early, []
    BudgetedGradient.pool_early = lambda *args: early.append(pool_early(*args))
    for algorithm, options in (BUDGET, {}), (LATE, {"accumulate_grad_batches": 2}):
        early.clear()
        strategy = fit(module := model(), one_class_sites(3, 60), algorithm, devices=devices, **options)
        results.append((flat(module), strategy.bytes_sent, len(early), strategy._fit.run.channel.sent["exchange"]))
    return results, devices > 1 and with_uneven_steps()


def with_uneven_steps():
    module, found, coded, add = model(kind=Uneven), [], [], code.Code.add

    def watched(self, step, part, gradients, shares):
        coded.extend(each.abs().sum() for index, each in zip(part, gradients, strict=True) if index == 4)
        add(self, step, part, gradients, shares)

    code.Code.add = watched
    module.network[-1].weight.register_hook(lambda gradient: found.append(gradient.abs().sum()))
    fit(module, one_class_sites(3, 24), devices=3)
    return flat(module), torch.stack(found), torch.stack(coded)


@pytest.mark.slow
def test_sites_send_during_the_backward_pass_and_end_with_the_simulations_weights():
    ((simulated, _),), ranks = run_ranks(on_processes, 1, 1), run_ranks(on_processes, 3, 3)
    for results, (uneven, found, coded) in ranks:
        for (weights, counted, early, sent), (expected, in_simulation, *_) in zip(results, simulated, strict=True):
            torch.testing.assert_close(weights, expected, rtol=0, atol=1e-9)
            assert counted == in_simulation and sent == pytest.approx(counted[0], rel=0.01) and early >= 2 * 8
        assert torch.equal(uneven, ranks[0][1][0]) and len(found) >= 2 * 5
        torch.testing.assert_close(coded, found)


def at_a_site(me):
    code._SIZE_FOR_PARTS = 0
    trainer = site_trainer({"algorithm": BUDGET}, precision="64-true")
    trainer.fit(module := model(), DataLoader(one_class_sites(3, 60)[me], 4))
    return flat(module), trainer.strategy.bytes_sent[me], dict(trainer.strategy._fit.run.channel.sent)


@pytest.mark.slow
def test_real_sites_sum_through_the_one_that_listens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(code, "_SIZE_FOR_PARTS", 0)
    fit(rehearsed := model(), one_class_sites(3, 60), strategy={"graph": nx.Graph([(0, 2), (1, 2)])})
    for copies, (weights, counted, sent) in zip((1, 1, 2), run_sites(at_a_site, 3), strict=True):
        torch.testing.assert_close(weights, flat(rehearsed), rtol=0, atol=1e-9)
        # Only the first weights go whole.
        assert sent["average"] < 2.1 * weights.nbytes
        assert "relayed" not in sent and counted == pytest.approx(copies * 0.02 * 15 * weights.nbytes, rel=0.02)


def at_a_site_from(me, checkpoint):
    saver = ModelCheckpoint(f"site{me}", "{step}", every_n_train_steps=7, save_top_k=-1)
    callbacks = [saver, ledger := Ledger()]
    trainer = site_trainer({"algorithm": BUDGET}, precision="64-true", callbacks=callbacks, enable_checkpointing=True)
    resume = checkpoint and f"site{me}/{checkpoint}"
    trainer.fit(module := model(), DataLoader(one_class_sites(3, 120)[me], 4), ckpt_path=resume)
    assert len(ledger.sent) == (9 if checkpoint else 30)
    return flat(module)


@pytest.mark.slow
def test_real_sites_resume_with_the_same_bits():
    whole, resumed = (run_sites(at_a_site_from, 3, checkpoint) for checkpoint in (None, "step=21.ckpt"))
    assert all(torch.equal(each, whole[0]) for each in (*whole, *resumed))


class Slowed(Model):
    def on_train_batch_end(self, *_):
        """The links take a minute a step, by the channel's clock and the advice's."""
        self.trainer.strategy._fit.run.channel.seconds_waited += 60 * self.is_slowed
        self.lost += 60


def advice_when(slowed):
    said, module = [], model(kind=Slowed)
    module.is_slowed, module.lost = int(os.environ["RANK"]) in slowed, 0
    advice.rank_zero_info, advice.time = said.append, SimpleNamespace(perf_counter=lambda: time.time() + module.lost)
    fit(module, one_class_sites(2, 180), "auto", devices=2)
    return said


def advice_for_slow_links_and_for_a_slow_site():
    return advice_when({0, 1}), advice_when({0})


@pytest.mark.slow
def test_slow_links_earn_advice_once_and_a_slow_site_does_not():
    (line,), nothing = run_ranks(advice_for_slow_links_and_for_a_slow_site, 2)[0]
    assert "The links take 100%" in line and "auto:budget=0.02" in line and not nothing
