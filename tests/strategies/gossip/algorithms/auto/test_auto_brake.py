"""Least squares on inputs with a large mean: one direction is sharp, and the optimum has a closed form."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from pooled_problems import Model, fit, fit_pooled, node_losses, pooled_loss
from ranks import run_ranks
from rule_fixtures import weights_of
from torch import nn, optim
from torch.utils.data import TensorDataset

from litflock.strategies.gossip.algorithms.auto import brake
from litflock.strategies.gossip.algorithms.auto.brake import brakable, rank_for
from litflock.strategies.gossip.algorithms.local import WeightMatrix

NODES, BATCH, WIDTH = 12, 8, 12


def sites(steps):
    """Every batch of a site is the same, and each site's targets have an offset of their own."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=torch.float64)
    inputs = 1 + 0.5 * draw(NODES, BATCH, WIDTH)
    targets = inputs @ draw(WIDTH, WIDTH) + draw(NODES, 1, WIDTH)
    return [TensorDataset(x.repeat(steps, 1), y.repeat(steps, 1)) for x, y in zip(inputs, targets, strict=True)]


def half_square(outputs, targets):
    return (outputs - targets).square().sum(1).mean() / 2


def model(lr, optimizer=optim.SGD, **options):
    torch.manual_seed(0)
    network = nn.Linear(WIDTH, WIDTH, bias=False).double()
    return Model(network, lambda module: optimizer(module.parameters(), lr, momentum=0.9, **options), half_square)


class OwnSGD(optim.SGD):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "graph"), [(optim.SGD, "ring"), (OwnSGD, "ring"), (optim.SGD, "ring:drop_links=0.05")]
)
def test_a_rate_that_swings_without_the_brake_trains_as_pooled(optimizer, graph):
    data, module = sites(120), model(0.2, optimizer)
    target = pooled_loss(fit_pooled(model(0.2), data, BATCH), data)
    braked, free = (
        node_losses(fit(model(0.2, optimizer), data, rule, BATCH, {"graph": graph}), module, data).max()
        for rule in ("auto:rule=relay", "auto:rule=relay,brake=false")
    )
    assert braked < 1.002 * target and free > 1.02 * target


def test_it_is_sized_for_the_latest_message_that_is_allowed():
    # Sized for the short tree of four nodes alone, it lets this run diverge.
    data, lags = sites(200)[:4], {"max_staleness": 8, "faults": "late=0.2,late_steps=8"}
    target = pooled_loss(fit_pooled(model(0.2), data, BATCH), data)
    assert node_losses(fit(model(0.2), data, "auto", BATCH, lags), model(0.2), data).max() < 1.1 * target


@pytest.mark.slow
def test_with_several_directions_it_stands_three_sharp_ones(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randn, generator=generator, dtype=torch.float64)
    sharp = torch.linalg.qr(draw(32, 3)).Q.T
    inputs = 0.5 * draw(NODES, BATCH, 32) + 3 * draw(NODES, 1, 3) @ sharp
    targets = inputs @ draw(32, 32) + draw(NODES, 1, 32)
    data = [TensorDataset(x.repeat(120, 1), y.repeat(120, 1)) for x, y in zip(inputs, targets, strict=True)]
    torch.manual_seed(0)
    module = Model(nn.Linear(32, 32, bias=False).double(), model(0.15).make_optimizer, half_square)

    def loss(rank):
        run = fit(copy.deepcopy(module), data, batch=BATCH)
        assert run.algorithm.choice.brake_rank == rank
        return node_losses(run, module, data).max()

    with_one = loss(1)
    monkeypatch.setattr(brake, "_SHALLOW", 0)
    target = pooled_loss(fit_pooled(copy.deepcopy(module), data, BATCH), data)
    assert loss(7) < 1.1 * target and with_one > 10 * target


def test_weight_decay_has_its_pooled_optimum():
    data, module = sites(150), model(0.05, weight_decay=0.5)
    fit(module, data, batch=BATCH)
    inputs, targets = (torch.cat([site.tensors[part][:BATCH] for site in data]) for part in (0, 1))
    ridge = torch.linalg.solve(inputs.T @ inputs + 0.5 * len(inputs) * torch.eye(WIDTH), inputs.T @ targets)
    torch.testing.assert_close(module.network.weight.detach(), ridge.T, rtol=0, atol=0.003)


def test_at_a_small_rate_it_lets_go_and_has_cost_under_three_windows():
    start = model(0).network.weight.flatten()
    (earlier, _), (later, window), (free_earlier, _), (free_later, _) = (
        ((weights_of(run).mean(0) - start).norm().item(), run.algorithm.choice.brake_window)
        for rule in ("auto", "auto:brake=false")
        for run in (fit(model(0.0000001), sites(steps), rule, BATCH) for steps in (90, 100))
    )
    speed = (free_later - free_earlier) / 10
    assert (later - earlier) / 10 == pytest.approx(speed, rel=0.02)
    assert 0 < (free_later - later) / speed < 3 * window


@pytest.mark.slow
@pytest.mark.parametrize("local_steps", [1, 2])
def test_a_resume_and_two_processes_give_the_same_while_it_brakes(local_steps, tmp_path):
    def weights(rule="auto", **options):
        run = fit(model(0.02), sites(38), rule, BATCH, {"local_steps": local_steps}, max_epochs=2, **options)
        return weights_of(run)

    whole = weights(enable_checkpointing=True, callbacks=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    assert (whole - weights("auto:brake=false")).abs().max() > 0.01
    assert torch.equal(weights(resume=tmp_path / "epoch=0.ckpt"), whole)
    torch.testing.assert_close(run_ranks(lambda: weights(devices=2), 2)[0], whole, rtol=0, atol=1e-9)


def test_it_still_works_after_a_long_time_at_a_rate_of_zero():
    class Waits(Model):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step >= 120)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    # With no momentum the window is short, so that in float32 a direction that only faded would be gone by then.
    def first_moves(rule):
        module = Waits(model(0).network.float(), lambda m: optim.SGD(m.parameters(), 1e-4), half_square)
        data = [TensorDataset(*(each.float() for each in site.tensors)) for site in sites(126)[:5]]
        return (weights_of(fit(module, data, rule, BATCH)).mean(0) - model(0).network.weight.flatten()).norm()

    assert first_moves("auto") < 0.9 * first_moves("auto:brake=false")


def test_weights_whose_gradient_is_masked_stay_where_they_are():
    keep = torch.rand(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) < 0.5

    class Masked(Model):
        def on_before_optimizer_step(self, optimizer):
            self.network.weight.grad.mul_(keep)

    module = Masked(model(0).network, model(0.05).make_optimizer, half_square)
    module.network.weight.data[:4].mul_(keep[:4])
    start = module.network.weight.detach().clone()
    moves = weights_of(fit(module, sites(40), batch=BATCH)) - start.flatten()
    assert moves[:, ~keep.flatten()].abs().max() < 1e-12 < moves[:, keep.flatten()].abs().min()


def test_an_input_that_some_sites_never_see_keeps_its_pooled_optimum():
    data, module = sites(200), model(0.05)
    for site in data[::2]:
        site.tensors[0][:, 0] = 0
    fit(module, data, batch=BATCH)
    inputs, targets = (torch.cat([site.tensors[part][:BATCH] for site in data]) for part in (0, 1))
    best = torch.linalg.lstsq(inputs, targets).solution
    torch.testing.assert_close(module.network.weight.detach(), best.T, rtol=0, atol=0.003)


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), max_size=8))
def test_the_directions_are_an_eighth_of_the_model_at_most_and_tall_matrices_always_have_room(shapes):
    matrices = [WeightMatrix(start=index, rows=rows, columns=columns) for index, (rows, columns) in enumerate(shapes)]
    parameters = sum(rows * columns for rows, columns in shapes)
    chosen = brakable(matrices, parameters)
    assert 8 * sum(each.columns + 1 for each in chosen) <= parameters
    rank = rank_for(matrices, parameters)
    assert 4 * sum(min(rank, each.columns // 4) * (each.columns + 1) for each in chosen) <= parameters
    assert {each for each in matrices if each.rows >= 9 and each.columns >= 8} <= set(chosen)
