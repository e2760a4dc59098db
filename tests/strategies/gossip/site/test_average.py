"""The average model, where averaging the stored tensors is not enough, and what hooks see of it at the end."""

import io

import lightning as L
import pytest
import torch
from plain_gossip import NODES, Classifier, PlainGossip, assert_close, gossip, mlp, node_states, val_loader
from schedulefree import AdamWScheduleFree
from torch import nn

from litflock.strategies.gossip.net.channel import Channel
from litflock.strategies.gossip.site import averaging
from litflock.strategies.gossip.site.layout import Layout
from litflock.strategies.gossip.site.tensors import NodeTensors


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_average_of_spectrally_normalized_nodes_is_normalized(normalize):
    def network():
        return nn.Sequential(nn.Flatten(), normalize(nn.Linear(36, 8)), nn.Tanh(), nn.Linear(8, 3))

    module = Classifier(network, lambda parameters: torch.optim.SGD(parameters, 3.0))
    gossip(module, strategy={"averaging_rate": 0.1})
    module.eval()(torch.zeros(1, 36, dtype=torch.float64))
    assert torch.linalg.matrix_norm(module.model[1].weight, 2).item() == pytest.approx(1, abs=0.01)


def schedule_free(parameters):
    return AdamWScheduleFree(parameters, lr=0.1)


class SwitchesPerNode(Classifier):
    def on_train_epoch_start(self):
        self.trainer.optimizers[0].train()

    def on_validation_epoch_start(self):
        self.trainer.optimizers[0].eval()


class SwitchesOnce(Classifier):
    def on_train_start(self):
        self.trainer.optimizers[0].train()

    def on_validation_model_eval(self):
        self.eval()
        self.trainer.optimizers[0].eval()

    def on_validation_model_train(self):
        self.train()
        self.trainer.optimizers[0].train()

    def on_train_end(self):
        self.trainer.optimizers[0].eval()


@pytest.mark.parametrize("kind", [SwitchesPerNode, SwitchesOnce])
def test_under_a_schedule_free_optimizer_it_is_the_mean_of_the_evaluation_weights(kind):
    plain = PlainGossip(Classifier(mlp, schedule_free))
    for optimizer in plain.optimizers:
        optimizer.train()
    for optimizer in plain.run().optimizers:
        optimizer.eval()
    module = kind(mlp, schedule_free)
    trainer = gossip(module, val=val_loader())
    assert_close((node_states(trainer), module.state_dict()), (plain.states, plain.average))
    x, y = val_loader().dataset.tensors
    assert_close(trainer.callback_metrics["val_loss_consensus"], nn.functional.cross_entropy(module(x), y))


def test_many_nodes_in_bfloat16_are_summed_in_float32():
    layer, count = nn.Linear(64, 1, bias=False).bfloat16(), 600
    tensors = NodeTensors(Layout({"": layer}, [layer.weight]), count)
    tensors.attach()
    tensors.x.copy_(torch.randn(count, 64, generator=torch.Generator().manual_seed(0)) + 0.01)
    tensors.x[0] = 50
    averaging.average(tensors, Channel(0, torch.zeros(count).long().numpy(), torch.device("cpu")))
    torch.testing.assert_close(tensors.stacks["weight"][-1, 0], tensors.x.double().mean(0).bfloat16())


def saved(module):
    torch.save(module.state_dict(), file := io.BytesIO())
    return file.getvalue()


def test_a_save_at_the_end_holds_the_final_model_and_no_save_holds_all_nodes():
    files = {}

    class Exporting(Classifier):
        def on_train_end(self):
            files["module"] = saved(self)

    exports = L.pytorch.callbacks.LambdaCallback(
        on_train_end=lambda _, module: files.update(callback=saved(module)),
        on_train_epoch_end=lambda _, module: files.update(first_node=saved(module)),
    )
    module = Exporting(mlp)
    gossip(module, callbacks=[exports], strategy={"final_rounds": 2})
    assert {len(file) for file in files.values()} == {len(saved(module))}
    assert_close(torch.load(io.BytesIO(files["module"])), module.state_dict(), 0)
    assert_close(torch.load(io.BytesIO(files["callback"])), PlainGossip(Classifier(mlp)).run().average)


def test_an_edit_before_a_resume_or_at_the_end_reaches_every_node():
    def reset(_, module):
        module.model[3].bias.data.fill_(7)

    gossip(Classifier(mlp), max_epochs=1).save_checkpoint("half.ckpt")
    seen = []
    before = L.pytorch.callbacks.LambdaCallback(
        on_train_start=reset,
        on_train_epoch_start=lambda trainer, _: seen.extend(trainer.strategy.map_nodes(lambda m: m.state_dict())),
        on_train_end=reset,
    )
    after = node_states(gossip(Classifier(mlp), ckpt_path="half.ckpt", callbacks=[before]))
    assert [state["model.3.bias"].tolist() for state in seen + after] == [[7] * 3] * 2 * NODES
    assert_close(
        [state["model.1.bias"] for state in seen],
        [s["model.1.bias"] for s in PlainGossip(Classifier(mlp)).run(1).states],
    )


@pytest.mark.parametrize("fuse", [False, "auto"])
def test_every_nodes_parameters_are_aligned_with_no_padding_in_sight(fuse):
    offsets = set()

    class Odd(Classifier):
        def on_train_batch_start(self, *_):
            offsets.update(each.data_ptr() % 16 for each in (*self.parameters(), *self.buffers()))

    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))

    trainer = gossip(Odd(network), strategy={"fuse": fuse})
    assert offsets == {0}
    assert trainer.strategy.bytes_sent == [6 * 2 * 8 * sum(each.numel() for each in network().parameters())] * NODES
    assert_close(node_states(trainer), PlainGossip(Classifier(network)).run().states)
