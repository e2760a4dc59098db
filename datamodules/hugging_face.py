"""Hugging Face data sets, recognized by their methods, so that litflock needs no `datasets` package."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, default_collate
from torchvision.transforms.functional import to_tensor

from litflock.common.errors import UsageError
from litflock.datamodules.folders.decoding import usual_white


def is_hugging_face(dataset: Any) -> bool:
    return all(hasattr(type(dataset), name) for name in ("with_format", "column_names"))


def reads_hugging_face(dataset: Any) -> bool:
    """Whether the samples come from such a data set, also through `Subset` and `ConcatDataset`."""
    if isinstance(dataset, Subset):
        return reads_hugging_face(dataset.dataset)
    return (
        any(map(reads_hugging_face, dataset.datasets))
        if isinstance(dataset, ConcatDataset)
        else is_hugging_face(dataset)
    )


def has_transform(dataset: Any) -> bool:
    return dataset.format["type"] == "custom"


def stored_column(dataset: Any, name: str) -> list[Any] | None:
    """A whole column as it is stored. No other column is decoded, and no transform runs."""
    return dataset.with_format(None)[name][:] if name in dataset.column_names else None


def collate_rows(rows: list[Any]) -> Any:
    """`default_collate` for rows of plain Python values, which it would turn into transposed lists or refuse."""
    if not isinstance(rows[0], Mapping):
        return default_collate(rows)
    return {name: _stacked(name, [row[name] for row in rows]) for name in rows[0]}


def _stacked(name: str, values: list[Any]) -> Any:
    first = values[0]
    try:
        if isinstance(first, Image.Image):
            return torch.stack([_pixels(image) for image in values])
        if isinstance(first, float | list) and _holds_numbers(first):
            return torch.tensor(values)
        return values if isinstance(first, list) and first and isinstance(first[0], str) else default_collate(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"Cannot stack the column {name!r} into a batch ({str(error).rstrip('.')}). "
            "Make its values alike, leave it out with `columns=`, or pass a `collate_fn`."
        ) from None


def _pixels(image: Image.Image) -> torch.Tensor:
    """Floats from 0 for black to 1 for white. An image of floats stays as it is."""
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "I" and usual_white(values) is None:
            raise ValueError(f"an image has 32-bit pixels from {values.min()} to {values.max()}, on an unknown scale")
        return torch.from_numpy(values.astype(np.float32))[None] / 65535
    if image.mode not in ("1", "L", "LA", "RGB", "RGBA", "F"):  # indices into a palette, or other colours
        image = image.convert("RGBA").convert("RGB")
    return to_tensor(image)


def _holds_numbers(value: Any) -> bool:
    return all(map(_holds_numbers, value[:1])) if isinstance(value, list) else isinstance(value, int | float)
