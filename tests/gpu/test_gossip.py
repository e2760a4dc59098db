"""Gossip on one card against the CPU: every rule, a resume, lower precisions, and the nodes' state after `fit`."""

import warnings

import pytest
import torch
from cuda_devices import assert_same, normed
from lightning.pytorch.callbacks import ModelCheckpoint
from plain_gossip import (
    BATCH,
    NODES,
    Classifier,
    Shards,
    Transformer,
    gossip,
    images,
    mlp,
    node_states,
    tokens,
    train_loader,
    val_loader,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from litflock.strategies.gossip.algorithms import DSGD
from litflock.strategies.gossip.algorithms.registry import ALGORITHMS
from litflock.strategies.gossip.errors import DivergedError

IN_ROUNDS = ("fedprox", "scaffold", "diloco", "noloco")


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)


def in_float32(count, seed):
    x, y = images(count, seed).tensors
    return TensorDataset(x.float(), y)


@pytest.mark.parametrize("fuse", [True, False])
def test_batch_norm_and_validation(cuda, fuse):
    def outcome(accelerator):
        module = Classifier(normed)
        fitted = gossip(module, val=val_loader(), accelerator=accelerator, max_epochs=1, strategy={"fuse": fuse})
        return node_states(fitted), module.state_dict(), fitted.callback_metrics["val_loss"]

    assert_same(outcome("cuda"), outcome("cpu"))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_rule(cuda, algorithm):
    def states(accelerator):
        strategy = {"algorithm": algorithm, "nodes": 4, "local_steps": 2 if algorithm in IN_ROUNDS else 1}
        options = {"accelerator": accelerator, "strategy": strategy, "max_epochs": 1}
        return node_states(gossip(Classifier(mlp, plain_sgd), train_loader(nodes=4), **options))

    assert_same(states("cuda"), states("cpu"))


def test_sampled_clients_through_a_resume(cuda):
    options = {"strategy": {"algorithm": "scaffold", "local_steps": 2, "participation": 0.4}, "val": val_loader()}
    gossip(Classifier(normed, plain_sgd), accelerator="cuda", max_epochs=1, **options).save_checkpoint("first.ckpt")
    resumed = gossip(Classifier(normed, plain_sgd), ckpt_path="first.ckpt", accelerator="cuda", **options)
    assert_same(node_states(resumed), node_states(gossip(Classifier(normed, plain_sgd), **options)))


def attention():
    """A frozen embedding, which the nodes share, below a layer that only vmap can fuse."""
    network = Transformer()
    network.embed.requires_grad_(False)
    network.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return network


def test_a_partly_frozen_transformer_fuses(cuda):
    options = {"train": train_loader(tokens), "val": val_loader(tokens), "max_epochs": 1}
    fitted = gossip(Classifier(attention), accelerator="cuda", strategy={"fuse": True}, **options)
    assert_same(node_states(fitted), node_states(gossip(Classifier(attention), strategy={"fuse": False}, **options)))


@pytest.mark.parametrize("resumed_on", ["cuda", "cpu"])
def test_a_resume(cuda, resumed_on):
    options = {"strategy": {"algorithm": "relay"}}
    gossip(Classifier(normed, adamw), accelerator="cuda", max_epochs=1, **options).save_checkpoint("first.ckpt")
    resumed = gossip(Classifier(normed, adamw), ckpt_path="first.ckpt", accelerator=resumed_on, **options)
    assert_same(node_states(resumed), node_states(gossip(Classifier(normed, adamw), **options)))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_stays_near_float32(cuda, precision, fuse):
    def states(**options):
        return node_states(gossip(Classifier(mlp, plain_sgd).float(), train_loader(in_float32), **options))

    if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported():
        pytest.skip("needs a card with bfloat16")
    lower, exact = states(accelerator="cuda", precision=precision, strategy={"fuse": fuse}), states()
    assert_same(lower, exact, 0.005)
    with pytest.raises(AssertionError):
        assert_same(lower, exact, 1e-6)


def test_tf32_does_not_round_the_models(cuda, tf32):
    """With no learning rate, mixing equal models must leave them as they are."""
    module = Classifier(mlp, lambda parameters: torch.optim.SGD(parameters, lr=0.0)).float()
    start = {name: value.clone() for name, value in module.state_dict().items()}
    fitted = gossip(module, train_loader(in_float32), accelerator="cuda", strategy={"graph": "full"})
    assert_same(node_states(fitted), [start] * NODES, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("fuse", ["auto", False])
def test_compile(fuse):
    """The model's 235 weights would leave every other node off the alignment that Inductor assumes."""
    module = Classifier(normed).float()
    module.model.compile()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compiled = gossip(module, train_loader(in_float32), accelerator="cuda", strategy={"fuse": fuse})
    assert_same(node_states(compiled), node_states(gossip(Classifier(normed).float(), train_loader(in_float32))), 1e-3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 5, 2, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(x[:, 0])[0][:, -1])


@pytest.mark.gpu
def test_cudnn_finds_an_rnns_weights_in_one_piece():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights are not part of single contiguous chunk")
        fitted = gossip(Classifier(Recurrent), accelerator="cuda")
    assert_same(node_states(fitted), node_states(gossip(Classifier(Recurrent))))


def odd_sizes():
    """Float32 tensors of 252, 7, 21 and 3 numbers: 283 in all."""
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 7), nn.Tanh(), nn.Linear(7, 3))


def test_every_nodes_parameters_are_aligned_and_the_padding_never_shows(cuda):
    offsets, widths = [], set()

    class Measured(Classifier):
        def on_train_batch_end(self, *_):
            offsets.extend(parameter.data_ptr() % 16 for parameter in self.parameters())

    class Watching(DSGD):
        def update(self, step):
            widths.add(step.x.shape[1])
            super().update(step)

    options = {"accelerator": "cuda", "max_epochs": 1, "strategy": {"algorithm": Watching(), "fuse": False}}
    fitted = gossip(Measured(odd_sizes).float(), train_loader(in_float32), **options)
    assert offsets == [0] * (3 * NODES * 4) and widths == {283}
    assert fitted.strategy.bytes_sent == [3 * 2 * 283 * 4] * NODES
    fitted.save_checkpoint("last.ckpt")
    stored = torch.load("last.ckpt", map_location="cpu", weights_only=True)["gossip"]["nodes"]
    sizes = [each.untyped_storage().nbytes() for record in stored for each in record["tensors"].values()]
    assert sum(sizes) == NODES * 283 * 4


def test_nothing_after_fit_changes_a_nodes_buffers_or_splits_the_module(cuda):
    def history(accelerator):
        module, seen = Classifier(normed, adamw), []
        fitted = gossip(module, accelerator=accelerator, max_epochs=1)

        def second_fit():
            fitted.fit_loop.max_epochs = 2
            fitted.fit(module, train_loader())

        def saved():
            fitted.save_checkpoint("last.ckpt")
            records = torch.load("last.ckpt", map_location="cpu", weights_only=True)["gossip"]["nodes"]
            return [record["tensors"] for record in records]

        for action in (
            lambda: [],
            saved,
            lambda: fitted.strategy.map_nodes(lambda node: node.model[1].running_mean.clone()),
            lambda: fitted.validate(module, val_loader(), verbose=False),
            second_fit,
            saved,
        ):
            seen.append((action() or [], node_states(fitted), {k: v.clone() for k, v in module.state_dict().items()}))
            assert {tensor.device.type for tensor in module.state_dict().values()} == {"cpu"}
        return seen

    on_card = history("cuda")
    assert_same(on_card, history("cpu"))
    for _, states, average in on_card[1:4]:
        assert_same((states, average), on_card[0][1:], 0)


def test_a_diverged_node_is_named_before_a_checkpoint_holds_it(cuda, tmp_path):
    shards = [images(3 * BATCH, node) for node in range(NODES)]
    shards[3].tensors[0][BATCH] = torch.nan
    every_step = ModelCheckpoint(tmp_path / "saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"accelerator": "cuda", "callbacks": [every_step], "enable_checkpointing": True}
    with pytest.raises(DivergedError, match=r"(?i)node 3\b"):
        gossip(Classifier(normed), DataLoader(Shards(shards), BATCH), **options)
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["step=1.ckpt"]
