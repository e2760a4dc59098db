import pytest
import torch
from lightning.pytorch import Callback
from pooled_problems import Model, fit, fit_pooled, mlp, node_losses, one_class_sites, pooled_loss
from torch import nn, optim
from torch.utils.data import TensorDataset


def sgd(module):
    return optim.SGD(module.parameters(), 0.02, momentum=0.9)


def test_sites_of_one_class_learn_as_pooled_on_the_fused_path_and_the_module_is_as_it_was():
    sites = one_class_sites(8, 960)
    ours, local, plain = (Model(mlp(batch_norm=True), sgd, steps=120) for _ in "abc")
    attributes = set(vars(ours.network[1]))
    strategy = fit(ours, sites, batch=8, strategy={"fuse": True})
    target = pooled_loss(fit_pooled(plain, sites, batch=8), sites)
    gap = node_losses(strategy, ours, sites).max() - target
    uncorrected = node_losses(fit(local, sites, "auto:batch_norm=false", batch=8), local, sites).min() - target
    assert gap < 0.15 and gap < uncorrected / 5
    assert strategy.fused and ours.network[1].training and set(vars(ours.network[1])) == attributes
    assert ours.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize(("graph", "steps", "tolerance"), [("ring", 90, 0.02), ("directed-ring", 100, 0.02)])
def test_the_statistics_are_those_of_the_pooled_samples(graph, steps, tolerance):
    generator, sizes = torch.Generator().manual_seed(0), [6000, 1000, 2000, 1000]
    inputs = [5 * node + torch.randn(size, 1, generator=generator).double() for node, size in enumerate(sizes)]
    sites = [TensorDataset(each, torch.zeros(len(each))) for each in inputs]
    module = Model(nn.BatchNorm1d(1).double(), sgd, loss=lambda x, _: x.mean())
    rule = "auto" if graph == "ring" else "auto:rule=dsgd"
    strategy = fit(module, sites, rule, batch=200, strategy={"graph": graph}, max_epochs=-1, max_steps=steps)
    for node in range(4):
        state = strategy.node_state_dict(node)
        assert state["network.running_mean"].item() == pytest.approx(torch.cat(inputs).mean().item(), rel=tolerance)
        assert state["network.running_var"].item() == pytest.approx(torch.cat(inputs).var().item(), rel=tolerance)


@pytest.mark.parametrize(("is_mixed", "batches"), [(False, 50), (True, 100)])
def test_statistics_are_fixed_half_way_only_if_the_nodes_differ(is_mixed, batches):
    module = Model(mlp(batch_norm=True), sgd)
    fit(module, one_class_sites(4, 800, is_mixed), batch=8)
    assert module.network[1].num_batches_tracked == batches


def test_a_layer_that_the_user_has_frozen_keeps_its_statistics():
    class Freeze(Callback):
        def on_train_start(self, trainer, module):
            module.network[1].eval()

    module = Model(mlp(batch_norm=True), sgd)
    layer = module.network[1]
    mean, variance = layer.running_mean.normal_().clone(), layer.running_var.uniform_(0.5, 2).clone()
    fit(module, one_class_sites(4, 40), callbacks=[Freeze()])
    assert torch.equal(layer.running_mean, mean) and torch.equal(layer.running_var, variance) and not layer.training
