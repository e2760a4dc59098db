"""What a host is sent of a checkpoint that it does not have: its own nodes and the run's progress, and nothing else.

A whole checkpoint also holds whatever the writer's hooks, callbacks and loaders have put there, which may be records.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from litflock.common.lightning import is_instance
from litflock.strategies.gossip.adapter import internals
from litflock.strategies.gossip.adapter.owners import layout_of
from litflock.strategies.gossip.site.optimizers import take_out
from litflock.strategies.gossip.site.records.section import SECTION, for_others

_PROGRESS = ("epoch", "global_step", "pytorch-lightning_version", "optimizer_states", "lr_schedulers")
#: A host builds these for itself. The last three are `WeightAveraging`'s and `litflock train`'s.
_NOT_NEEDED = (
    *("hyper_parameters", "hparams_name", "hparams_type", "legacy_pytorch-lightning_version"),
    *("datamodule_hyper_parameters", "datamodule_hparams_name", "datamodule_hparams_type"),
    *("current_model_state", "averaging_state", "litflock_train"),
)
_KNOWN_PACKAGES = ("lightning.", "pytorch_lightning.", "litflock.")
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


def parcel_for(nodes: Sequence[int], trainer: Trainer, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """For the host of these nodes. The checkpoint's gossip section, if it has one, is in the latest format."""
    parcel = {key: checkpoint[key] for key in _progress_keys(trainer) if key in checkpoint}
    layout = layout_of(trainer)
    at_home = {*layout.personal_aliases, *checkpoint.get(SECTION, {}).get("personal", ())}
    names = (_tensor_names(trainer) & checkpoint["state_dict"].keys()) - at_home
    parcel["state_dict"] = {name: checkpoint["state_dict"][name] for name in names}
    parcel["callbacks"] = _blanked(_callback_states(trainer, checkpoint.get("callbacks", {})), at_home)
    if layout.personal_parameters and "optimizer_states" in parcel:
        # Where there is a section, each node's record has the state.
        empty: dict[str, Any] = {"state": {}} if SECTION in checkpoint else {}
        parcel["optimizer_states"] = [{**each, **empty} for each in parcel["optimizer_states"]]
        if trainer.optimizers:
            take_out(layout.personal_parameters.values(), trainer.optimizers, parcel["optimizer_states"])
        else:
            parcel["optimizer_states"] = []
    if "loops" in checkpoint:
        parcel["loops"] = {name: {**loop, "state_dict": {}} for name, loop in checkpoint["loops"].items()}
    if section := checkpoint.get(SECTION):
        personal = layout.personal
        needed = {*nodes, *(record.get("stand_in") for record in section["nodes"])}
        records = [
            for_others(record, personal)
            if node in needed
            else {k: record[k] for k in record.keys() & {"bytes_sent", "stand_in"}}
            for node, record in enumerate(section["nodes"])
        ]
        common = {name: tensor for name, tensor in section["common"].items() if name not in personal}
        parcel[SECTION] = {**section, "nodes": records, "common": common}
    return parcel


def left_behind(trainer: Trainer, checkpoint: Mapping[str, Any]) -> list[str]:
    """The names of the parts that a resume needs and that no parcel takes along."""
    known = {*_progress_keys(trainer), *_NOT_NEEDED, "state_dict", "callbacks", "loops", SECTION}
    names = [str(key) for key in checkpoint if key not in known]
    names += sorted(checkpoint["state_dict"].keys() - _tensor_names(trainer))
    if trainer.state.fn == "fit":
        states = checkpoint.get("callbacks", {})
        names += [type(each).__name__ for each in _callbacks(trainer) if each.state_key in states and not _passes(each)]
        loaders = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
        names += ["the training loader's state"] * any(loaders)
    return names


def take_over(trainer: Trainer, parcel: dict[str, Any]) -> None:
    """During the strategy's `setup`, go on from a parcel. No `on_load_checkpoint` runs, as it would miss its keys."""
    trainer.strategy.load_model_state_dict(parcel, strict=False)
    for callback in filter(_passes, _callbacks(trainer)):
        if state := parcel["callbacks"].get(callback.state_key):
            is_saver = is_instance(callback, ModelCheckpoint)
            callback.load_state_dict(_in_folder(state, callback.dirpath) if is_saver else state)  # type: ignore[attr-defined]
    internals.resume_training_from(trainer, parcel)


def _blanked(state: Any, names: Collection[str]) -> Any:
    """A callback may keep a copy of the model, whose personal tensors must not go along."""
    if not (names and isinstance(state, Mapping)):
        return state
    return {
        key: torch.zeros_like(each) if key in names and isinstance(each, torch.Tensor) else _blanked(each, names)
        for key, each in state.items()
    }


def _progress_keys(trainer: Trainer) -> list[str]:
    return [*_PROGRESS, type(trainer.precision_plugin).__qualname__]


def _tensor_names(trainer: Trainer) -> set[str]:
    """A `state_dict` may also hold extra state, and the predictions that a metric has kept."""
    module = trainer.lightning_module
    tensors = *module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)
    return {name for name, _ in tensors}


def _callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def _passes(callback: Callback) -> bool:
    """Whether its state is known to be counters and logged values, by which all hosts have to decide alike."""
    is_known = type(callback).state_dict.__module__.startswith(_KNOWN_PACKAGES)
    return is_instance(callback, ModelCheckpoint) or (is_known and not getattr(callback, "state_holds_paths", False))


def _callback_states(trainer: Trainer, stored: Mapping[str, Any]) -> dict[str, Any]:
    states = {}
    for callback in filter(_passes, _callbacks(trainer)):
        if is_instance(callback, ModelCheckpoint):
            # It has restored only what suits its folder, and the other host must agree with that.
            states[callback.state_key] = _in_folder(ModelCheckpoint.state_dict(callback), None)
        elif callback.state_key in stored:
            states[callback.state_key] = stored[callback.state_key]
    return states


def _in_folder(state: Mapping[str, Any], folder: Any) -> dict[str, Any]:
    """A `ModelCheckpoint`'s state with its files in another folder. With None, only their names are left."""

    def moved(path: str) -> str:
        home = f"{state['dirpath']}{os.sep}"
        name = path if state["dirpath"] is None else path[len(home) :] if path.startswith(home) else Path(path).name
        return f"{folder}{os.sep}{name}" if folder and name else name

    paths = {key: moved(str(state[key])) for key in _PATHS}
    scores = {moved(path): score for path, score in state["best_k_models"].items()}
    return {**state, **paths, "dirpath": folder, "best_k_models": scores}
