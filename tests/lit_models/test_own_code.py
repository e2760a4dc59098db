"""A loaded model trains on with the optimizer and the scheduler that it had, or says that it cannot."""

from functools import partial

import lightning as L
import pytest
import torch
from torch.optim import RMSprop
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

from litflock.common.errors import UsageError
from litflock.datamodules import SyntheticDataModule
from litflock.lit_models import LitLeNet

OWN = {"optimizer": partial(RMSprop, lr=1e-4), "schedule": partial(ExponentialLR, gamma=0.5)}


def fit(model):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, enable_checkpointing=False, **quiet)
    trainer.fit(model, SyntheticDataModule(train_size=4, val_size=4, batch_size=4))
    trainer.save_checkpoint("last.ckpt")
    (optimizer,) = trainer.optimizers
    return type(optimizer).__name__, optimizer.param_groups[0]["lr"]


def load(**given):
    return LitLeNet.load_from_checkpoint("last.ckpt", weights_only=True, **given)


def test_torchs_own_classes_come_back_however_often_the_model_is_saved():
    assert fit(LitLeNet(**OWN)) == fit(load()) == fit(load()) == ("RMSprop", 5e-5)
    with pytest.raises(UsageError, match="lr serves a named optimizer"):
        load(lr=0.5)
    assert fit(load(optimizer="sgd", schedule="constant")) == fit(load()) == ("SGD", 0.1)


@pytest.mark.parametrize(
    ("name", "code"),
    [("optimizer", lambda weights: RMSprop(weights)), ("schedule", partial(LambdaLR, lr_lambda=lambda epoch: 1))],
)
def test_other_code_is_asked_for_when_training_goes_on(name, code):
    first = fit(LitLeNet(**{name: code}))
    assert load()(torch.zeros(1, 1, 28, 28)).shape == (1, 10)
    with pytest.raises(UsageError, match=f"load_from_checkpoint\\(path, {name}="):
        fit(load())
    assert fit(load(**{name: code})) == first


@pytest.mark.parametrize("description", [None, {"class": "lr_scheduler", "keywords": {}}])
def test_a_checkpoint_that_describes_no_optimizer_of_torchs_gets_no_default(description):
    fit(LitLeNet(optimizer=OWN["optimizer"]))
    content = torch.load("last.ckpt", weights_only=True)
    del content["own_training"]
    torch.save(content | ({"own_training": {"optimizer": description}} if description else {}), "last.ckpt")
    with pytest.raises(UsageError, match="your own optimizer"):
        fit(load())
