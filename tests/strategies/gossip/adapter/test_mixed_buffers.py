"""Which buffers `mix_buffers` sends to another process."""

import torch
from plain_gossip import Classifier, gossip, mlp, train_loader
from ranks import run_ranks


class Remembers(Classifier):
    def __init__(self):
        super().__init__(mlp)
        self.register_buffer("saved", torch.zeros(1).double())
        self.register_buffer("unsaved", torch.zeros(1).double(), persistent=False)

    def training_step(self, batch, batch_idx):
        self.found = self.saved.item(), self.unsaved.item()
        for buffer in (self.saved, self.unsaved):
            buffer.fill_(self.trainer.strategy.current_node)
        return super().training_step(batch, batch_idx)


def found_at_the_second_step():
    strategy = {"nodes": 2, "mix_buffers": True, "fuse": False}
    trainer = gossip(Remembers(), train_loader(nodes=2), strategy=strategy, devices=2, max_steps=2)
    return trainer.strategy.map_nodes(lambda module: module.found)


def test_a_buffer_that_is_no_part_of_the_model_stays_in_its_process():
    assert run_ranks(found_at_the_second_step, 2)[0] == [(0.5, 0), (0.5, 1)]
