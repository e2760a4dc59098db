"""`check` tells what a real run then does."""

import copy
from functools import partial

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from module_patterns import Patterned
from plain_gossip import Classifier, assert_close, gossip, mlp, train_loader, val_loader
from torch import nn, optim

from litflock.common.errors import UsageError
from litflock.datamodules import DirichletDataModule, SyntheticDataModule
from litflock.lit_models import LitLeNet
from litflock.strategies import check, shared
from litflock.strategies.gossip.site.attributes.copies import contents


def test_it_names_what_is_per_node_and_shared_and_leaves_the_module_alone(capsys):
    class Recording(Patterned):
        def validation_step(self, batch, batch_idx):
            self.seen.append(batch_idx)
            super().validation_step(batch, batch_idx)

    module = Recording(["OwnMeter", "ValidationMeter", "DecayInHparams", "MetricInAPlainDict"])
    module.seen, module.data, module.unused = shared([]), val_loader().dataset, [1]
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    report = check(module, train_loader(nodes=7), val_data=val_loader(), fuse=True)
    per_node = {"meter.total", "meter.values", "scores", "hparams.beta", "metrics['train']"}
    assert per_node <= set(report.per_node) and "unused" not in report.per_node
    assert report.shared == {"seen": "marked", "data": "a TensorDataset"}
    assert (report.nodes, report.fused, report.warnings) == (7, True, [])
    assert capsys.readouterr().out == f"{report}\n"
    assert_close(module.state_dict(), before, 0)
    assert (module.seen, module.meter.values, module.hparams.beta) == ([], [], 1)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_it_says_why_a_module_of_the_other_package_does_not_fuse():
    class Hooked(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp().double()

        def train_dataloader(self):
            return train_loader()

        def training_step(self, batch, batch_idx):
            return self.net(batch[0]).sum()

        def on_after_backward(self):
            pass

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), 0.01)

    assert "Fused: no, because the module has hooks around its own backward pass" in str(check(Hooked()))


def test_it_gives_a_refusal_and_refuses_bad_arguments():
    assert "LBFGS needs one model" in str(check(Classifier(optimizer=optim.LBFGS), train_loader(), algorithm="dsgd"))
    with pytest.raises(UsageError, match="not a Linear"):
        check(nn.Linear(1, 1), train_loader())
    with pytest.raises(UsageError, match="nodes"):
        check(Classifier(), train_loader(), nodes=0)


def test_it_takes_a_data_module():
    pooled = SyntheticDataModule(batch_size=4, channels=1, image_size=28, train_size=96, val_size=8)
    assert check(LitLeNet(), DirichletDataModule(pooled, nodes=6, alpha=1.0, seed=0)).nodes == 6


@pytest.mark.parametrize("algorithm", ["dsgd", "gradient-tracking"])
def test_the_memory_is_what_a_run_of_that_size_holds(algorithm):
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 900).requires_grad_(False), nn.Linear(900, 3))

    def held(trainer, *_):
        nodes = trainer.strategy._run.nodes
        parts = [vars(each) for each in (nodes.tensors, nodes.optimizers, nodes.rule)]
        tensors = [each for each, _ in contents(parts, lambda _: False) if isinstance(each, torch.Tensor)]
        storages = [each.untyped_storage() for each in tensors]
        sizes.append(sum({each.data_ptr(): each.nbytes() for each in storages}.values()))

    make = partial(Classifier, network, partial(optim.SGD, lr=0.01, momentum=0.9 * (algorithm == "dsgd")))
    report, sizes, options = check(make(), train_loader(nodes=40), algorithm=algorithm), [], {"algorithm": algorithm}
    callbacks = [L.pytorch.callbacks.LambdaCallback(on_train_batch_end=held)]
    gossip(make(), train_loader(nodes=40), strategy={"nodes": 40, **options}, callbacks=callbacks, max_epochs=1)
    assert report.total_bytes - 40 * report.bytes_per_node["messages"] == pytest.approx(sizes[-1], rel=0.15)
