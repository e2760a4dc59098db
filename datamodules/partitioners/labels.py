"""Find a data set's labels, if possible without loading its samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from litflock.common.errors import UsageError

LABEL_NAMES = ("targets", "labels", "_labels", "target", "label", "y")


def read_labels(dataset: Any) -> NDArray[Any]:
    """One label per sample: from an attribute such as `targets`, or else from each `(input, label)` or dict sample."""
    if isinstance(dataset, Subset):
        return read_labels(dataset.dataset)[np.asarray(dataset.indices, dtype=np.int64)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([read_labels(part) for part in dataset.datasets])
    if isinstance(dataset, TensorDataset) and len(dataset.tensors) > 1:
        return _as_array(dataset.tensors[1])
    for name in LABEL_NAMES:
        stored: Any = getattr(dataset, name, None)
        is_sequence = np.iterable(stored) and not isinstance(stored, str | Mapping)
        if is_sequence and len(stored) == len(dataset):
            labels = _as_array(stored)
            transform = getattr(dataset, "target_transform", None)
            return labels if transform is None else np.array([_as_array(transform(one)) for one in labels.tolist()])
    return np.array([_label_of(dataset[index]) for index in range(len(dataset))])


def _label_of(sample: Any) -> NDArray[Any]:
    found = []
    if isinstance(sample, Mapping):
        found = [sample[name] for name in LABEL_NAMES if name in sample]
    elif isinstance(sample, Sequence) and not isinstance(sample, str):
        found = list(sample[1:2])
    if not found or _as_array(found[0]).size != 1:
        raise UsageError(
            "Cannot find one label per training sample. Give the data set a `targets` attribute, or pass `labels=`."
        )
    return _as_array(found[0])


def _as_array(values: Any) -> NDArray[Any]:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
