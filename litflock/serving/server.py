"""A model and its data, served through a Trainer as a user's own would be."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden

from litflock.callbacks import LatencyProfiler
from litflock.callbacks.latency.report import Report
from litflock.catalog import DataShape, build_data, build_module, is_import_path, named_network, shape_of
from litflock.common.checkpoints import load_checkpoint
from litflock.common.errors import UsageError
from litflock.common.options import split_options
from litflock.datamodules.arrivals import PacedLoader
from litflock.launching.lightning import plain_trainer
from litflock.lit_models.networks.registry import SMALL_IMAGE
from litflock.serving.workload import Workload

#: Warnings that a client's notes repeat.
NOTED = ("The trace has", "LatencyProfiler measured nothing")
_USUAL_SHAPE = (3, 224)
# The rest of a checkpoint's settings are about training, and a schedule would tie a request's work to the run's length.
_NETWORK_SETTINGS = ("norm", "channels_last")


class Server:
    """Builds a workload's model and data once, for any number of measurements."""

    def __init__(self, workload: Workload, accelerator: str) -> None:
        self.workload, self.accelerator = workload, accelerator
        seed_everything(workload.seed, verbose=False)
        checkpoint = _read_checkpoint(workload.checkpoint) if workload.checkpoint else {}
        saved = checkpoint.get("hyper_parameters") or {}
        arch = workload.arch or saved.get("network")
        # An import path from a file would let that file run code.
        if not isinstance(arch, str) or (not workload.arch and is_import_path(arch)):
            raise UsageError(f"The checkpoint {workload.checkpoint} does not name its network. Give the arch as well.")
        if saved.get("network_kwargs") and not split_options(arch)[1] and not is_import_path(arch):
            arch += ":" + ",".join(f"{name}={value!r}" for name, value in saved["network_kwargs"].items())
        data, shape = _build_data(workload, arch, saved)
        options = {name: saved[name] for name in _NETWORK_SETTINGS if saved.get(name)}
        options |= {"norm": workload.norm} if workload.norm else {}
        self.module: LightningModule = build_module(arch, shape, **options)
        if workload.checkpoint:
            _load_weights(self.module, checkpoint["state_dict"], workload.checkpoint, arch)
        self.batches = _whole_batches(data, workload)
        if workload.mode == "inference" and not is_overridden("predict_step", self.module):
            self.batches = _InputsOnly(self.batches)

    def serve(self, loader: PacedLoader, callbacks: Sequence[Callback] = ()) -> Report | None:
        """Answer the loader's requests. None if none of them was measured."""
        profiler, first_step = LatencyProfiler(warmup_steps=0, verbose=False), _FirstStep()
        trainer = plain_trainer(
            accelerator=self.accelerator,
            devices=1,
            precision=self.workload.precision,
            max_epochs=1,
            limit_val_batches=0,
            callbacks=[first_step, *callbacks, profiler],
            plugins=[LightningEnvironment()],  # a client is no rank of a cluster's job
        )
        try:
            if self.workload.mode == "train":
                trainer.fit(self.module, loader)
            else:
                trainer.predict(self.module, loader, return_predictions=False)
        except (RuntimeError, ValueError, MisconfigurationException) as error:
            if isinstance(error, UsageError) or first_step.done:
                raise
            raise UsageError(
                f"The model fails on its first batch: {' '.join(str(error).split())[:300]} "
                "Check the batch size, and the data set or the synthetic image_size, channels and classes."
            ) from error
        return next(iter(profiler.reports.values()), None)


class _FirstStep(Callback):
    done = False

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.done = True

    on_predict_batch_end = on_train_batch_end


class _InputsOnly:
    """Lightning's own `predict_step` would hand `forward` the targets too."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return (batch[0] if isinstance(batch, list | tuple) else batch for batch in self.batches)


def _read_checkpoint(path: str) -> dict[str, Any]:
    content = load_checkpoint(path)
    if not isinstance(content, dict) or not content:
        raise UsageError(f"The checkpoint {path} holds no weights. Give a Lightning checkpoint or a state dict.")
    return content if "state_dict" in content else {"state_dict": content}


def _load_weights(module: LightningModule, weights: dict[str, Any], path: str, arch: str) -> None:
    # A plain state dict is the network's own, without the module's prefix.
    bare = not any(str(key).startswith("network.") for key in weights) and hasattr(module, "network")
    try:
        (module.get_submodule("network") if bare else module).load_state_dict(weights)
    except RuntimeError as error:
        first = " ".join(str(error).split("\n")[1:2]).strip()[:160]
        raise UsageError(
            f"The checkpoint {path} does not fit {arch}: {first} Check the arch, norm, data set and image size."
        ) from None


def _build_data(workload: Workload, arch: str, saved: dict[str, Any]) -> tuple[Any, DataShape]:
    options, shape = {}, None
    name, given = split_options(workload.dataset)
    if name.lower() == "synthetic":
        options = {**_synthetic_shape(workload, arch, saved), "constant": True, **given}
        shape = DataShape(options["channels"], options["image_size"], options["num_classes"])
        shape.check_batch(workload.batch_size)
        # Which labels occur costs no time, but a pattern for each of 1,000 classes would cost memory.
        options |= {"num_classes": min(shape.classes or 1, 10), "train_size": max(1024, workload.batch_size)}
    elif workload.image_size or workload.channels or workload.classes:
        raise UsageError(f"image_size, channels and classes shape synthetic data. Leave them out for {name}.")
    data = build_data(
        workload.dataset,
        data_dir=workload.data_dir,
        batch_size=workload.batch_size,
        workers=workload.workers,
        seed=workload.seed,
        options=options,
    )
    data.prepare_data()
    data.setup("fit" if workload.mode == "train" else "predict")
    return data, shape or shape_of(data)


def _synthetic_shape(workload: Workload, arch: str, saved: dict[str, Any]) -> dict[str, Any]:
    network = named_network(arch)
    channels, side = (network.in_channels, network.image_size) if network else _USUAL_SHAPE
    side = workload.image_size or saved.get("image_size") or side
    return {
        "channels": workload.channels or saved.get("in_channels") or channels,
        "image_size": side,
        "num_classes": workload.classes or saved.get("num_classes") or (10 if side <= SMALL_IMAGE else 1000),
    }


def _whole_batches(data: Any, workload: Workload) -> Any:
    """Training data for training and test data for inference, with no short last batch to flatter the figures."""
    training = workload.mode == "train"
    if not hasattr(data, "loader"):  # a user's data module
        return data.train_dataloader() if training else _users_evaluation_loader(data)
    dataset = data.train_dataset if training or getattr(data, "constant", False) else data.test_dataset
    if len(dataset) < workload.batch_size:
        raise UsageError(
            f"{workload.dataset} has {len(dataset)} samples for a batch of {workload.batch_size}. Lower it."
        )
    keep_workers = workload.workers > 0
    return data.loader(dataset, workload.batch_size, shuffle=training, drop_last=True, persistent_workers=keep_workers)


def _users_evaluation_loader(data: Any) -> Any:
    for hook, stage in (("predict", "predict"), ("test", "test"), ("val", "validate"), ("train", "fit")):
        if is_overridden(f"{hook}_dataloader", data):
            data.setup(stage)
            return getattr(data, f"{hook}_dataloader")()
    raise UsageError(f"{type(data).__name__} has no data loader. Give it a predict_dataloader.")
