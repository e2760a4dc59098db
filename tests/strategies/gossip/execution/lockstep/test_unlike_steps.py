"""Steps that differ between the nodes, or that set things up around the places where the nodes meet."""

import random
import warnings
from functools import partial

import pytest
import torch
from joined_batches import BATCH, SITES, ResNet, assert_is_pooled, fit_plain, fit_shared, normed, skewed_sites
from plain_gossip import Classifier, cnn, mlp, node_states
from ranks import run_ranks
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from litflock.common.errors import UsageError

LABELS = None


class Watching(Classifier):
    def training_step(self, batch, batch_idx):
        global LABELS
        LABELS, before = batch[1], random.random()
        logits = self(batch[0])
        self.seen = LABELS.tolist(), before, random.random(), torch.rand(()).item()
        self.log("label", LABELS.double().mean(), on_epoch=True)
        return F.cross_entropy(logits, LABELS)


@pytest.mark.parametrize("fuse", ["auto", False])
def test_logs_attributes_globals_and_random_numbers_stay_each_nodes_own(fuse):
    shared = fit_shared(Watching(cnn), strategy={"fuse": fuse}).strategy
    apart = fit_shared(Watching(cnn), strategy={"algorithm": "dsgd", "fuse": False}).strategy
    assert shared.node_metrics["label"] == [0, 1, 2, 0]
    assert shared.map_nodes(lambda module: module.seen) == apart.map_nodes(lambda module: module.seen)


class Wayward(Classifier):
    """Each node skips some batches, and some layers."""

    def __init__(self):
        super().__init__(lambda: nn.ModuleList([nn.Linear(36, 3), *(nn.BatchNorm1d(3) for _ in range(3))]))

    def training_step(self, batch, batch_idx):
        if random.random() < 0.3:
            return None
        x = self.model[0](batch[0].flatten(1))
        for layer in self.model[1:]:
            x = x + layer(x).tanh() if random.random() < 0.6 else x
        return F.cross_entropy(x, batch[1])


class Codebook(Classifier):
    def __init__(self):
        super().__init__(mlp)
        for name in "codes", "centre", "queue", "by_class":
            self.register_buffer(name, torch.zeros(2 * BATCH if name == "queue" else 3, dtype=torch.float64))

    def training_step(self, batch, batch_idx):
        values = batch[0].mean((1, 2, 3))
        if not self.codes.any():
            self.codes.copy_(values)
        self.centre = values.mean().expand(3).clone()
        self.queue[batch_idx % 2 * BATCH :][:BATCH] = values
        self.by_class[batch[1][0]] += 1
        return super().training_step(batch, batch_idx)


def parameters_of_unlike_nodes(devices):
    trainers = [fit_shared(make(), devices=devices) for make in (Wayward, Codebook, Classifier)]
    names = [[name for name, _ in each.lightning_module.named_parameters()] for each in trainers[:1]]
    states = [node_states(each) for each in trainers]
    return [[state[name] for name in names[0]] for state in states[0]], states[1:]


@pytest.mark.slow
def test_processes_change_nothing_where_nodes_skip_write_buffers_or_drop_out():
    alone = parameters_of_unlike_nodes(1)
    assert not torch.equal(alone[0][0][0], Wayward().model[0].weight)
    for spread in run_ranks(parameters_of_unlike_nodes, 3, 3):
        torch.testing.assert_close(spread, alone, rtol=0, atol=1e-9)


def test_written_buffers_stay_in_step():
    values = torch.stack([site.tensors[0].mean((1, 2, 3)) for site in skewed_sites()])
    first, *others = node_states(fit_shared(Codebook(), max_epochs=1))
    torch.testing.assert_close(others, [first] * (SITES - 1), rtol=0, atol=0)
    torch.testing.assert_close(first["codes"], values[0, :BATCH])
    torch.testing.assert_close(first["centre"], values[:, -BATCH:].mean().expand(3))
    torch.testing.assert_close(first["queue"], torch.cat([values[2, 2 * BATCH :], values[1, BATCH : 2 * BATCH]]))
    assert first["by_class"].tolist() == [3, 3, 3]


class Scratch(Classifier):
    """Its graph saves a buffer that holds each node's own values."""

    def __init__(self):
        super().__init__(ResNet)
        self.register_buffer("scale", torch.zeros(BATCH, dtype=torch.float64), persistent=False)

    def training_step(self, batch, batch_idx):
        scale = batch[0].mean((1, 2, 3))
        scale = self.scale.copy_(scale) if len(scale) == BATCH else scale
        return (F.cross_entropy(self(batch[0]), batch[1], reduction="none") * scale).mean()


class Teacher(Classifier):
    """It turns off gradients, and swaps the weights, around calls in which the nodes meet."""

    def training_step(self, batch, batch_idx):
        with torch.no_grad():
            self.model.head.weight.clamp_(-0.3, 0.3)
            target = self(batch[0].flip(2)).softmax(1)
        halved = {name: each / 2 for name, each in self.model.named_parameters()}
        return F.cross_entropy(torch.func.functional_call(self.model, halved, batch[0]) + self(batch[0]), target)


class Balanced(Classifier):
    """It weighs its loss by the gradient of a parameter, as VQGAN does."""

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        (gradient,) = torch.autograd.grad(loss, self.model.stem[0].weight, retain_graph=True)
        return loss / gradient.norm().add(1)


class Resting(Classifier):
    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.model.train()(batch[0]), batch[1])
        self.model.eval()
        return loss


@pytest.mark.parametrize("fuse", ["auto", False])
@pytest.mark.parametrize("make", [Scratch, *(partial(kind, ResNet) for kind in (Teacher, Balanced, Resting))])
def test_what_a_step_sets_up_is_there_when_it_goes_on(make, fuse):
    assert_is_pooled(make, {"fuse": fuse})


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.norm(x.permute(1, 2, 0)).mean(2))


class Transposing(Classifier):
    def forward(self, x):
        return self.model(x[:, 0].transpose(0, 1))


def test_a_network_whose_first_dimension_is_not_the_batch_is_not_joined():
    assert not assert_is_pooled(partial(Transposing, TimeFirst)).fused


@pytest.mark.slow
def test_a_compiled_network_is_pooled_too():
    def make():
        module = Classifier(lambda: normed(nn.BatchNorm1d(8)))
        module.model.compile(backend="eager")
        return module

    assert_is_pooled(make)


class Checkpointed(Classifier):
    def forward(self, x):
        return checkpoint(self.model, x.requires_grad_(), use_reentrant=self.is_reentrant)


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_batch_norm_that_cannot_be_pooled_is_refused(is_reentrant):
    module = Checkpointed(ResNet)
    module.is_reentrant = is_reentrant
    with pytest.raises(UsageError, match="gradient checkpointing"):
        fit_shared(module)
    assert torch.is_grad_enabled()
    with pytest.raises(UsageError, match="TorchScript"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit_shared(Classifier(lambda: torch.jit.script(normed(nn.BatchNorm1d(8)))))


class Noisy(torch.optim.SGD):
    def step(self, closure):
        super().step(closure)
        for each in self.param_groups[0]["params"]:
            each.data += 0.01 * torch.randn_like(each)


class Twice(torch.optim.SGD):
    def step(self, closure):
        closure()
        return super().step(closure)


def test_an_optimizer_draws_the_same_on_all_nodes_and_may_evaluate_twice():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Something other than the shared gradient")
        first, *others = node_states(fit_shared(Classifier(mlp, partial(Noisy, lr=0.1))))
    torch.testing.assert_close(others, [first] * (SITES - 1), rtol=0, atol=0)
    assert_is_pooled(lambda: Classifier(mlp, partial(Twice, lr=0.1)))


class Nudging(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.model[-1].bias.data += 0.1 * batch[0].mean()


def test_nodes_that_a_hook_moves_apart_are_brought_together():
    with pytest.warns(UserWarning, match="take the mean of their weights"):
        first, *others = node_states(fit_shared(Nudging(mlp)))
    torch.testing.assert_close(others, [first] * (SITES - 1), rtol=0, atol=0)
    # The same shift of all logits changes no gradient, so here the mean is the pooled result.
    torch.testing.assert_close(first, fit_plain(Nudging(mlp)).lightning_module.state_dict(), rtol=0, atol=1e-9)
