import torch
from plain_gossip import Shards
from pooled_problems import InOrder, Model, mlp, one_class_sites
from rule_fixtures import trainer_for, weights_of
from torch.utils.data import DataLoader, TensorDataset

from litflock.strategies import GossipStrategy


def test_validating_a_node_that_has_left_changes_no_weight():
    sites = one_class_sites(4, 48)

    class Validated(Model):
        def validation_step(self, batch, index):
            self.log("loss", self.training_step(batch, index))

    class BySite(InOrder):
        def val_dataloader(self):
            return DataLoader(Shards([TensorDataset(*site[:4]) for site in sites]), 4)

    def weights(batches):
        strategy = GossipStrategy(4, "ring", "auto:hops=1", seed=0, faults="nodes=[1],start=2,end=11")
        module = Validated(mlp(batch_norm=True), lambda m: torch.optim.SGD(m.parameters(), 0.1))
        trainer = trainer_for(strategy, max_epochs=1, val_check_interval=4, limit_val_batches=batches)
        trainer.fit(module, BySite(sites, batch_size=4))
        return weights_of(strategy)

    assert torch.equal(weights(1), weights(0))
