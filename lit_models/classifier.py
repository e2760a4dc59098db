"""A LightningModule around any image classifier."""

import os
from functools import partial
from typing import Any

import torch
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import ReduceLROnPlateau
from typing_extensions import Self

from litflock.common.errors import UsageError
from litflock.common.lightning import PortableModule
from litflock.lit_models import own_code
from litflock.lit_models.networks import build_network
from litflock.lit_models.optimizers import named_optimizer
from litflock.lit_models.schedules import SCHEDULES, check_warmup, named_scheduler
from litflock.lit_models.scores import Scores
from litflock.lit_models.settings import make_plain


class ImageClassifier(PortableModule):
    """Trains any `nn.Module` that maps images to logits, or a network by name.

    >>> ImageClassifier("resnet18", num_classes=10, optimizer="adamw", schedule="cosine").network.fc
    Linear(in_features=512, out_features=10, bias=True)
    >>> own = ImageClassifier(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)), lr=0.01)

    A checkpoint holds no code, so `load_from_checkpoint` needs `network=` again for a network of your own. To
    train on, it also needs your own optimizer or scheduler, unless that is one of torch's with plain keywords.

    Args:
        network: An `nn.Module`, or a name: `lenet5`, `resnet20`, `vgg11-slim` or any torchvision classifier.
        num_classes: For a named network. By default 10 for small images and 1,000 for large ones.
        in_channels: For a named network. By default 3, or 1 for LeNet-5.
        image_size: For a named network. Up to 64 pixels, ResNet, VGG and MobileNet shrink the image less.
        norm: For ResNet, VGG and MobileNet: `none`, `batch`, `group`, `evonorm` or `evonorm-s0`.
        pretrained: For a named network: True, the name of torchvision's weights, or a weights file.
        network_kwargs: Further arguments for a named network's constructor.
        optimizer: `sgd`, `nesterov`, `adam`, `adamw`, `adagrad`, `adadelta`, or a function of the parameters.
        lr: By default the named optimizer's usual rate: 0.1 for SGD.
        momentum: For `sgd` and `nesterov`. By default 0.9.
        weight_decay: For a named optimizer. By default none; LitResNet, LitVGG and LitMobileNet have their own.
        schedule: `constant`, `steps`, `imagenet`, `cosine`, or a function from the optimizer to a scheduler.
        schedule_interval: Whether a scheduler of your own steps every `epoch` or every `step`.
        warmup: The share of the run's steps over which the rate rises linearly.
        warmup_epochs: The same, in epochs.
        label_smoothing: For the cross-entropy, in training and in evaluation.
        channels_last: Hold weights and images in the channels-last layout.
        compile: Run the network through `torch.compile`. The state dict keeps its keys.
    """

    def __init__(
        self,
        network: str | nn.Module | None = None,
        num_classes: int | None = None,
        *,
        in_channels: int | None = None,
        image_size: int | None = None,
        norm: str | None = None,
        pretrained: bool | str = False,
        network_kwargs: dict[str, Any] | None = None,
        optimizer: str | OptimizerCallable = "sgd",
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        schedule: str | LRSchedulerCallable = "constant",
        schedule_interval: str = "epoch",
        warmup: float = 0.0,
        warmup_epochs: float = 0.0,
        label_smoothing: float = 0.0,
        channels_last: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__()
        code = {"network": network, "optimizer": optimizer, "schedule": schedule}
        self.save_hyperparameters(ignore=[name for name, value in code.items() if not isinstance(value, str)])
        if not 0 <= label_smoothing <= 1:
            raise UsageError(f"label_smoothing must lie between 0 and 1, not {label_smoothing}.")
        if isinstance(optimizer, str):
            decay = self._usual_weight_decay(network, image_size) if weight_decay is None else weight_decay
            optimizer = named_optimizer(optimizer, lr, momentum, decay)
        elif lr is not None or momentum is not None or weight_decay:
            raise UsageError("lr, momentum and weight_decay serve a named optimizer. Set them in your own instead.")
        _check_schedule(schedule, schedule_interval, warmup, warmup_epochs)
        if isinstance(network, str):
            source = os.fspath(pretrained) if isinstance(pretrained, os.PathLike) else pretrained
            network = build_network(network, num_classes, in_channels, image_size, norm, source, **network_kwargs or {})
        elif not isinstance(network, nn.Module):
            raise UsageError(
                f"network must be an nn.Module or a name such as 'resnet18', not {network!r}. "
                "To load a checkpoint of your own network, use load_from_checkpoint(path, network=...)."
            )
        elif norm or pretrained or network_kwargs:
            raise UsageError("norm, pretrained and network_kwargs serve a named network. Leave them out for your own.")
        self.network: nn.Module = network
        if channels_last:
            self.network.to(memory_format=torch.channels_last)
        self.label_smoothing, self.channels_last, self.compile_network = label_smoothing, channels_last, compile
        self._make_optimizer = optimizer
        self._schedule, self._schedule_interval, self._warmup = schedule, schedule_interval, (warmup, warmup_epochs)
        self.scores = Scores()
        #: Accuracy per class in the latest validation or test (its first loader). NaN for a class with no image.
        self.class_accuracy: list[float] = []
        self._own_in_checkpoint: dict[str, Any] = {}

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning. An optimizer or scheduler of your own is never replaced by the default one."""
        model = super().load_from_checkpoint(*args, **kwargs)
        for name, description in model._own_in_checkpoint.items():
            if name not in kwargs and isinstance(model.hparams.get(name), str):
                model._use_own(name, description, kwargs)
        return model

    def setup(self, stage: str) -> None:
        # An evaluation that was interrupted has left its counts behind.
        self.scores.reset()
        # Not in the constructor: pickling, as for ddp_spawn, drops the compiled call.
        if self.compile_network:
            self.network.compile()

    def forward(self, images: Tensor) -> Any:
        if self.channels_last and images.ndim == 4:
            images = images.contiguous(memory_format=torch.channels_last)
        return self.network(images)

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """The mean cross-entropy, plus that of any auxiliary outputs at their papers' weights."""
        loss = F.cross_entropy(_logits(outputs), targets, label_smoothing=self.label_smoothing)
        if isinstance(outputs, tuple):
            for field, weight in (("aux_logits", 0.4), ("aux_logits1", 0.3), ("aux_logits2", 0.3)):
                if (auxiliary := getattr(outputs, field, None)) is not None:
                    loss = loss + weight * F.cross_entropy(auxiliary, targets, label_smoothing=self.label_smoothing)
        return loss

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, targets = batch
        outputs = self(images)
        loss = self.loss(outputs, targets)
        for key, value in (("train/loss", loss.detach()), ("train/acc", _accuracy(_logits(outputs), targets))):
            # Two calls, because with one Lightning would rename the step's value to KEY_step.
            self.log(key, value, prog_bar=key == "train/loss", batch_size=len(targets))
            self.log(f"{key}_epoch", value, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(targets))
        return loss

    def stacked_training_step(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each node's loss and logged values, from outputs `[nodes, batch, classes]` and targets `[nodes, batch]`."""
        if getattr(self.loss, "__func__", None) is ImageClassifier.loss:
            each = F.cross_entropy(
                outputs.flatten(0, 1), targets.flatten(0, 1), label_smoothing=self.label_smoothing, reduction="none"
            )
            losses = each.view(len(outputs), -1).mean(dim=1)
        else:
            losses = torch.stack([self.loss(*node) for node in zip(outputs, targets, strict=True)])
        return losses, {"train/loss": losses.detach(), "train/acc": _accuracy(outputs, targets)}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score(batch, dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score(batch, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The logits of a batch of images, with or without targets."""
        return _logits(self(batch if isinstance(batch, Tensor) else batch[0]))

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def configure_optimizers(self) -> Any:
        optimizer = self._make_optimizer(self.parameters())
        if not isinstance(self._schedule, str):
            own = self._schedule(optimizer)
            monitor = {"monitor": "val/loss"} if isinstance(own, ReduceLROnPlateau) else {}
            config = {"scheduler": own, "interval": self._schedule_interval, **monitor}
        elif SCHEDULES.canonical(self._schedule) == "constant" and not any(self._warmup):
            return optimizer
        else:
            scheduler = named_scheduler(self._schedule, optimizer, self.trainer, *self._warmup)
            config = {"scheduler": scheduler, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        settings = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        make_plain(settings)
        code = {"optimizer": self._make_optimizer, "schedule": self._schedule}
        if own := {name: own_code.describe(name, code[name]) for name in code if name not in settings}:
            checkpoint[own_code.KEY] = own
        # The checkpoint has the weights, so loading it must not need the download or the file again.
        if settings.get("pretrained"):
            settings["pretrained"] = False
            if getattr(self.network, "transform_input", False):
                settings["network_kwargs"] = {**(settings.get("network_kwargs") or {}), "transform_input": True}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The constructor saves every argument but those that are code.
        settings, own = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY), checkpoint.get(own_code.KEY, {})
        self._own_in_checkpoint = {
            name: own.get(name) for name in own_code.ARGUMENTS if settings and name not in settings
        }

    def _use_own(self, name: str, description: dict[str, Any] | None, given: dict[str, Any]) -> None:
        named_only = ("lr", "momentum", "weight_decay") if name == "optimizer" else ("warmup", "warmup_epochs")
        if wrong := [key for key in named_only if given.get(key)]:
            raise UsageError(f"{wrong[0]} serves a named {name}, and this model had your own. Pass {name}= as well.")
        setattr(self, "_make_optimizer" if name == "optimizer" else "_schedule", own_code.rebuild(name, description))
        for settings in (self.hparams, vars(self)["_hparams_initial"]):
            settings.pop(name, None)

    def _usual_weight_decay(self, network: Any, image_size: int | None) -> float:
        return 0.0

    def _score(self, batch: Any, loader: int) -> None:
        images, targets = batch
        outputs = self(images)
        logits = _logits(outputs)
        self.scores.update(logits, _labels(logits, targets), self.loss(outputs, targets), loader)

    def _log_scores(self, stage: str) -> None:
        if not self.scores.update_called:
            return
        per_loader = self.scores.compute()
        self.scores.reset()
        self.class_accuracy = per_loader[0]["class_accuracy"].tolist()
        # Every process has the same value already, and its maximum is exact. But gossip's nodes each have their own.
        is_node = getattr(self.trainer.strategy, "current_node", None) is not None
        log = partial(self.log, sync_dist=True, reduce_fx="mean" if is_node else "max", add_dataloader_idx=False)
        for index, scores in enumerate(per_loader):
            suffix = f"/dataloader_idx_{index}" if len(per_loader) > 1 else ""
            for name in ("loss", "acc", "acc_top5"):
                log(f"{stage}/{name}{suffix}", scores[name], prog_bar=name == "acc")


def _check_schedule(schedule: Any, interval: str, warmup: float, warmup_epochs: float) -> None:
    check_warmup(warmup, warmup_epochs)
    if interval not in ("epoch", "step"):
        raise UsageError(f"schedule_interval must be 'epoch' or 'step', not {interval!r}.")
    if isinstance(schedule, str):
        SCHEDULES.canonical(schedule)
    elif warmup or warmup_epochs:
        raise UsageError("Warm-up serves a named schedule. Build it into your own, as with torch's SequentialLR.")


def _logits(outputs: Any) -> Tensor:
    if isinstance(outputs, Tensor):
        return outputs
    return outputs.logits if hasattr(outputs, "logits") else outputs[0]


def _labels(logits: Tensor, targets: Tensor) -> Tensor:
    """Mixup's targets are probabilities, which count as their likeliest class."""
    return targets.argmax(dim=-1) if targets.ndim == logits.ndim else targets


def _accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.argmax(dim=-1) == _labels(logits, targets)).mean(dim=-1, dtype=torch.float32)
