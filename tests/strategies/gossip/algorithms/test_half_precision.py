import pytest
import torch
from lightning.pytorch import Trainer
from plain_gossip import QUIET
from pooled_problems import InOrder, Model, mlp, one_class_sites
from rule_fixtures import GOSSIP_RULES

from litflock.strategies import GossipStrategy


@pytest.mark.parametrize(
    ("rule", "precision", "message_dtype"),
    [
        *((rule, "bf16-true", None) for rule in GOSSIP_RULES),
        ("relay", "32-true", "bfloat16"),
        ("auto", "32-true", "float16"),
    ],
)
def test_equal_nodes_that_learn_nothing_keep_their_weights(rule, precision, message_dtype):
    module = Model(mlp().bfloat16().float(), lambda m: torch.optim.SGD(m.parameters(), 1e-30))
    before = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    sites = one_class_sites(7, 24)
    for site in sites:
        site.tensors = site.tensors[0].float(), site.tensors[1]
    strategy = GossipStrategy(7, "ring", rule, message_dtype=message_dtype, final_rounds=0 if message_dtype else 6)
    trainer = Trainer(strategy=strategy, accelerator="cpu", devices=1, precision=precision, max_epochs=1, **QUIET)
    trainer.fit(module, InOrder(sites, batch_size=1))
    after = torch.nn.utils.parameters_to_vector(module.parameters()).float()
    assert (after - before).norm() < 1e-4 * before.norm()
