"""Hosts that differ are told so at once, each of them."""

import re

import pytest
import torch
from own_hosts import records, run_hosts, sites, trainer_at
from plain_gossip import Classifier, mlp
from torch import nn
from torch.utils.data import DataLoader

from litflock.common.errors import UsageError
from litflock.datamodules import NodeDataModule

REFUSALS = {
    "head": r"the model's model.3.weight: rank 0 has \[3, 8\] .* rank 1 has \[4, 8\]",
    "head in validate": r"the model's model.3.weight",
    "frozen": "trained_parameters",
    "sizes": "the number of node 0's samples: rank 0 has 8, and rank 1 has 12",
    "rate": "optimizer_settings",
    "length": "length",
    "graph": "graph_fingerprint",
    "own sets": "Each process has a data set of its own",
}


def differ_in(what, me):
    module = Classifier(mlp, lambda weights: torch.optim.SGD(weights, 0.1 + me * (what == "rate")))
    if what.startswith("head"):
        module.model[3] = nn.Linear(8, 3 + me, dtype=torch.float64)
    module.model[1].bias.requires_grad_(not (me and what == "frozen"))
    data = NodeDataModule(sites(me, [8 + 4 * me * (what == "sizes"), 16]), batch_size=4).train_dataloader()
    graph = [[0.75, 0.25], [0.25, 0.75]] if me and what == "graph" else None
    trainer = trainer_at(me, {"graph": graph, "algorithm": "dsgd"}, max_epochs=1 + me * (what == "length"))
    if what == "head in validate":
        trainer.validate(module, DataLoader(records(me, 8)))
    trainer.fit(module, DataLoader(records(me, 16), 4) if what == "own sets" else data)


def try_each(me):
    messages = {}
    for what in REFUSALS:
        with pytest.raises(UsageError) as refusal:
            differ_in(what, me)
        messages[what] = str(refusal.value)
    differ_in("nothing", me)
    return messages


@pytest.mark.slow
def test_each_difference_is_named_at_both_hosts():
    first, second = run_hosts(try_each)
    assert first == second
    assert [what for what, pattern in REFUSALS.items() if not re.search(pattern, first[what])] == []
