"""What all nodes have in common is held once, and stops being so the moment that one of them writes to it."""

from pathlib import Path

import pytest
import torch
from plain_gossip import (
    NODES,
    Classifier,
    PlainGossip,
    assert_close,
    gossip,
    images,
    node_states,
    train_loader,
    val_loader,
)
from ranks import run_ranks
from torch import nn
from torch.utils.data import TensorDataset

from litflock.strategies.gossip.site.copy_on_write import SharedValue


class Adapted(nn.Module):
    def __init__(self, width=40):
        super().__init__()
        self.base, self.head = nn.Linear(36, width).requires_grad_(False), nn.Linear(width, 3)
        self.register_buffer("table", torch.randn(50, width))

    def forward(self, x):
        return self.head((self.base(x.flatten(1).to(self.base.weight.dtype)) + self.table[0]).tanh().to(x.dtype))


def address(tensor):
    return torch._C._data_address(tensor)


@pytest.mark.parametrize("write", [lambda t: t.data.add_(1), lambda t: t.numpy().fill(1), lambda t: t[1:].zero_()])
def test_torch_still_shows_every_write_and_keeps_the_value_before_it(write):
    live = torch.arange(6.0)
    known = SharedValue(live)
    assert (live * 2).sum() == 30 and not known.may_differ_from(live) and address(known.value) == address(live)
    write(live)
    assert known.may_differ_from(live) and known.value.tolist() == list(range(6))


@pytest.mark.parametrize("fuse", [False, "auto"])
def test_frozen_weights_and_constant_buffers_exist_once(fuse):
    seen = set()

    class Watched(Classifier):
        def on_train_batch_end(self, *_):
            seen.add((address(self.model.base.weight), address(self.model.table)))

        on_validation_batch_end = on_train_batch_end

    trainer = gossip(Watched(Adapted), val=val_loader(), strategy={"fuse": fuse})
    assert len(seen) == 1
    assert_close(node_states(trainer), PlainGossip(Classifier(Adapted)).run().states)


def test_a_checkpoint_holds_them_once_and_resumes():
    def make():
        return Classifier(lambda: Adapted(4000), lambda parameters: torch.optim.Adagrad(parameters, 0.01))

    module = make()
    gossip(module, max_epochs=1).save_checkpoint("once.ckpt")
    sizes = {name: each.nbytes for name, each in module.state_dict().items()}
    trained = sum(size for name, size in sizes.items() if "head" in name)
    assert Path("once.ckpt").stat().st_size < sum(sizes.values()) + 2 * (NODES + 1) * trained + 50_000
    assert_close(node_states(gossip(make(), ckpt_path="once.ckpt")), node_states(gossip(make())), 0)
    stored = torch.load("once.ckpt", weights_only=True)
    assert torch.equal(stored["state_dict"]["model.base.weight"], module.model.base.weight)


def test_a_module_may_leave_its_frozen_weights_out_of_the_checkpoint():
    class Lean(Classifier):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["model.base.weight"]

    def make():
        module = Lean(Adapted)
        module.strict_loading = False
        return module

    gossip(make(), max_epochs=1).save_checkpoint("lean.ckpt")
    section = torch.load("lean.ckpt", weights_only=True)["gossip"]
    assert "model.base.weight" not in {**section["common"], **section["nodes"][0]["tensors"]}
    assert_close(node_states(gossip(make(), ckpt_path="lean.ckpt")), node_states(gossip(make())), 0)


class Teacher(Classifier):
    """Only the last node moves its frozen layer and its table, in ways that leave no version behind."""

    def __init__(self, is_last=None):
        super().__init__(Adapted)
        self.is_last = is_last

    def on_train_batch_end(self, *_):
        if self.trainer.strategy.current_node == NODES - 1 if self.is_last is None else self.is_last:
            self.model.base.weight.data.mul_(0.9).add_(self.model.head.weight.data.mean())
            self.model.table = self.model.table + 0.1


def taught(devices, **options):
    module = Teacher()
    trainer = gossip(module, devices=devices, **options)
    trainer.save_checkpoint("taught.ckpt")
    return node_states(trainer), module.state_dict()


def test_a_node_that_writes_gets_its_own_and_keeps_it_through_a_resume():
    plain = PlainGossip(Teacher(is_last=False))
    plain.models[-1].is_last = True
    plain.run()
    assert_close(taught(1), (plain.states, plain.average))
    assert_close(run_ranks(lambda n: taught(n, max_epochs=1), 2, 2)[0][0], taught(1, max_epochs=1)[0])
    assert_close(taught(1, ckpt_path="taught.ckpt"), (plain.states, plain.average))


def test_a_base_in_bfloat16_with_adapters_in_float32():
    def make():
        module = Classifier(Adapted).float()
        module.model.base.bfloat16()
        return module

    def floats(count, seed):
        x, y = images(count, seed).tensors
        return TensorDataset(x.float(), y)

    train = train_loader(floats)
    assert_close(node_states(gossip(make(), train)), PlainGossip(make(), train).run().states, 1e-5)
