"""BatchNorm by a reference batch, against plain models that are written out here."""

import copy

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from pooled_problems import Model, fit, fit_pooled, mlp, node_losses, one_class_sites, pooled_loss
from ranks import run_ranks
from rule_fixtures import weights_of
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from torchvision.ops import StochasticDepth

from litflock.common.errors import UsageError
from litflock.strategies.gossip.algorithms import DSGD
from litflock.strategies.gossip.algorithms.gradient_all_reduce import GradientAllReduce
from litflock.strategies.gossip.execution.reference.noise import Moments
from litflock.strategies.gossip.net.channel import Channel

BATCH = 8


class SharedWithReference(GradientAllReduce):
    uses_reference_batch = True


class MixedWithReference(DSGD):
    uses_reference_batch = True
    warns_of_skew = False


def sgd(module):
    return optim.SGD([each for each in module.parameters() if each.requires_grad], 0.02, momentum=0.9)


def convolutions(*middle, norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), norm(4), nn.ReLU(), *middle, nn.Conv2d(4, 5, 3), nn.BatchNorm2d(5, affine=False)
    return nn.Sequential(*layers, nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 4)).double()


def image_sites(nodes=3, steps=4):
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(nodes, BATCH * steps, 3, 6, 6, generator=generator, dtype=torch.float64)
    return [TensorDataset(each + node, torch.full([len(each)], node)) for node, each in enumerate(images)]


@pytest.fixture
def drawn(monkeypatch):
    """The noise of each draw."""
    found, draw = [], Moments.draw
    monkeypatch.setattr(Moments, "draw", lambda *args, **kwargs: found.append(draw(*args, **kwargs)) or found[-1])
    return found


def by_reference(network, reference, inputs):
    for layer in network:
        if isinstance(layer, nn.BatchNorm2d):
            variance, mean = torch.var_mean(reference, (0, 2, 3), correction=0, keepdim=True)
            layer.running_mean, layer.running_var = mean.detach().flatten(), variance.detach().flatten()
            weight, bias = (layer.weight[:, None, None], layer.bias[:, None, None]) if layer.affine else (1, 0)
            reference, inputs = (
                (x - mean) / (variance + layer.eps).sqrt() * weight + bias for x in (reference, inputs)
            )
        else:
            reference, inputs = layer(reference), layer(inputs)
    return inputs


@pytest.mark.parametrize(
    ("rule", "strategy"),
    [(SharedWithReference, {}), *((MixedWithReference, {"graph": "full", "fuse": fuse}) for fuse in (True, False))],
)
def test_after_one_plain_step_it_is_one_model_that_is_normalized_by_the_reference(rule, strategy, drawn):
    sites, module = image_sites(), Model(convolutions(), sgd)
    run = fit(module, sites, rule(), BATCH, strategy)
    plain = Model(convolutions(), sgd)
    optimizer = sgd(plain)
    for step in range(4):
        for inputs, targets in (site[step * BATCH : (step + 1) * BATCH] for site in sites):
            outputs = by_reference(plain.network, drawn[-1], inputs) if step else plain.network(inputs)
            (F.cross_entropy(outputs, targets) / len(sites)).backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = {name: value for name, value in plain.state_dict().items() if value.is_floating_point()}
    for node in range(3):
        state = run.node_state_dict(node)
        torch.testing.assert_close({name: state[name] for name in expected}, expected, rtol=0, atol=1e-10)
    assert run.fused == strategy.get("fuse", True)
    assert [(type(each), set(vars(each))) for each in module.network.modules()] == [
        (type(each), set(vars(each))) for each in plain.network.modules()
    ]


def test_sites_of_one_class_learn_as_pooled():
    sites = one_class_sites(8, 960)
    ours, local, plain = (Model(mlp(batch_norm=True), sgd, steps=120) for _ in "abc")
    strategy = fit(ours, sites, "auto:hops=1", BATCH, {"fuse": True})
    target = pooled_loss(fit_pooled(plain, sites, BATCH), sites)
    gap = node_losses(strategy, ours, sites).max() - target
    uncorrected = node_losses(fit(local, sites, "auto:hops=1,batch_norm=false", BATCH), local, sites).min() - target
    assert gap < 0.03 and gap < uncorrected / 10


class NormAndAct(nn.BatchNorm2d):
    """Written as timm's is."""

    def forward(self, x):
        self.num_batches_tracked.add_(self.training)
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training).sin()


class Drops(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5, self.training)


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Frames(nn.Sequential):
    """Its layers see two rows for each sample."""

    def forward(self, x):
        return super().forward(x.reshape(-1, 2, *x.shape[2:])).reshape(x.shape)


class OwnForward(Model):
    """The module is its own network, with BatchNorm in two parts and a result that is no tensor."""

    def forward(self, x, scale=1):
        return {"logits": self.network[3:](self.network[:3](x) * scale), "none": None}

    def training_step(self, batch, _):
        return F.cross_entropy(self.forward(batch[0], scale=2)["logits"], batch[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Model(convolutions(nn.Dropout(inplace=False), StochasticDepth(0.5, "row"), Drops()), sgd),
        lambda: Model(convolutions(norm=NormAndAct), sgd),
        lambda: Model(convolutions(Recomputed(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))), sgd),
        lambda: Model(convolutions(Frames(nn.BatchNorm2d(2))), sgd),
        lambda: OwnForward(convolutions(), sgd),
    ],
    ids=["dropout", "subclass", "checkpointing", "frames", "own forward"],
)
def test_all_sites_have_the_same_statistics_on_every_path(make):
    fused, loop = (
        fit(make(), image_sites(), MixedWithReference(), BATCH, {"graph": "full", "fuse": fuse})
        for fuse in ("auto", False)
    )
    torch.testing.assert_close(weights_of(fused), weights_of(loop), rtol=0, atol=1e-10)
    for run in fused, loop:
        torch.testing.assert_close(run.node_state_dict(2), loop.node_state_dict(0), rtol=0, atol=1e-10)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_trained_network_starts_as_the_function_that_it_was(fuse):
    sites, network = image_sites(), convolutions()
    for _ in range(4):
        network(3 * sites[1][:][0] + 2)
    before = copy.deepcopy(network.state_dict())
    module = Model(network, lambda each: optim.SGD(each.parameters(), 0))
    run = fit(module, sites, "auto:hops=1", BATCH, {"fuse": fuse})
    for name in (name for name in before if "running" in name):
        torch.testing.assert_close(run.node_state_dict(1)[f"network.{name}"], before[name], rtol=0, atol=1e-10)


def test_a_pass_that_only_finds_the_shapes_does_not_count_as_training():
    passed = convolutions()
    passed(torch.zeros(2, 3, 6, 6).double())
    runs = [fit(Model(each, sgd), image_sites(), "auto:hops=1", BATCH) for each in (passed, convolutions())]
    assert torch.equal(*(run.node_state_dict(0)["network.0.weight"] for run in runs))


def test_a_layer_that_the_user_has_frozen_keeps_its_statistics_until_it_thaws():
    seen = []

    class Freeze(Callback):
        def on_train_epoch_start(self, trainer, module):
            seen.append(module.network[1].running_mean.clone())
            module.network[1].train(trainer.current_epoch > 0)

    module = Model(mlp(batch_norm=True), sgd)
    mean = module.network[1].running_mean.normal_().clone()
    fit(module, one_class_sites(4, 32), "auto:hops=1", BATCH, callbacks=[Freeze()], max_epochs=2)
    assert torch.equal(seen[1], mean) and 0 < (module.network[1].running_mean - mean).abs().max() < 0.5


def test_images_of_another_size_get_a_reference_of_that_size(drawn):
    class Grows(Model):
        def training_step(self, batch, index):
            return super().training_step([F.interpolate(batch[0], 6 + 3 * (index // 2)), batch[1]], index)

    fit(Grows(convolutions(), sgd), image_sites(), "auto:hops=1,reference_rows=11", BATCH)
    assert drawn[-1].shape == (11, 3, 9, 9)


class Mixes(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Keeps(nn.Module):
    def forward(self, x):
        self.features = x.detach()
        return x


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().sum()
        return x


class InTwoCalls(Model):
    def training_step(self, batch, _):
        return F.cross_entropy(self.network[1:](self.network[0](batch[0])), batch[1])


def hooked():
    module = Model(convolutions(), sgd)
    module.network[2].register_forward_hook(lambda *_: None)
    return module


UNFIT = {
    "keep its samples apart": lambda: Model(convolutions(Mixes()), sgd),
    "keeps a batch's values": lambda: Model(convolutions(Keeps()), sgd),
    "writes to 3.total": lambda: Model(convolutions(Counts()), sgd),
    "2 has a hook": hooked,
    "no module around network": lambda: InTwoCalls(convolutions(), sgd),
    "track_running_stats=True": lambda: Model(convolutions(nn.BatchNorm2d(4, track_running_stats=False)), sgd),
}


@pytest.mark.parametrize("cause", UNFIT)
def test_a_network_that_cannot_take_it_is_refused_or_gets_exact_statistics(cause):
    with pytest.raises(UsageError, match=f"{cause}.* leave out hops=1"):
        fit(UNFIT[cause](), image_sites(), "auto:hops=1", BATCH)
    run = fit(UNFIT[cause](), image_sites(), SharedWithReference(), BATCH)
    first, last = (run.node_state_dict(node)["network.1.running_mean"] for node in (0, 2))
    assert torch.equal(first, last)


def test_a_way_round_the_entrance_is_refused_when_it_is_taken():
    class Later(Model):
        def training_step(self, batch, index):
            return F.cross_entropy((self.network if index < 2 else self.network[:])(batch[0]), batch[1])

    with pytest.raises(UsageError, match=r"network\.1 was reached in another way"):
        fit(Later(convolutions(), sgd), image_sites(), "auto:hops=1", BATCH, {"fuse": False})


@pytest.mark.parametrize(("different", "is_told"), [(7, False), (8, True)])
def test_a_site_tells_nothing_of_fewer_than_eight_different_samples(different, is_told, monkeypatch, drawn):
    sent, gather = [], Channel.all_gather
    monkeypatch.setattr(Channel, "all_gather", lambda *args: sent.append(args[2]) or gather(*args))
    inputs = 1000 + torch.rand(different, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    sites = [TensorDataset(inputs.repeat(3, 1), torch.zeros(3 * different).long())] * 2
    fit(Model(mlp(batch_norm=True), sgd), sites, "auto:hops=1", batch=1)
    (report,) = (each for each in sent if isinstance(each, dict) and "inputs" in each)
    assert bool(report["inputs"]["network"]["moments"]) == is_told and not report["inputs"]["network"]["like"].numel()
    torch.testing.assert_close(drawn[-1].mean(0), inputs.mean(0) * is_told)


def test_the_noise_has_the_pooled_mean_and_the_covariance_of_colours_and_neighbours():
    white = torch.randn(600, 3, 16, 16, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    smooth = sum(white.roll((down, right), (2, 3)) for down in (0, 1) for right in (0, 1))
    images = smooth + smooth[:, :1] + torch.tensor([5.0, -1, 0]).view(3, 1, 1) + white[:, :, :1, :1]
    noise = (Moments.of(images[:100]) + Moments.of(images[100:])).draw(32, (16, 16), seed=0)

    def covariance(rows):
        return torch.cat([rows, rows.roll(1, 3)], dim=1).transpose(0, 1).flatten(1).cov()

    torch.testing.assert_close(noise.mean((0, 2, 3)), images.mean((0, 2, 3)))
    assert (covariance(noise) - covariance(images)).norm() < 0.1 * covariance(images).norm()


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["auto:hops=1", SharedWithReference()])
def test_a_resume_and_two_processes_give_the_same(rule, tmp_path):
    def weights(**options):
        return weights_of(fit(Model(convolutions(Drops()), sgd), image_sites(), rule, BATCH, max_epochs=2, **options))

    whole = weights(enable_checkpointing=True, callbacks=ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    assert torch.equal(weights(resume=tmp_path / "epoch=0.ckpt"), whole)
    torch.testing.assert_close(run_ranks(lambda: weights(devices=2), 2)[0], whole, rtol=0, atol=1e-9)
