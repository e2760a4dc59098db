import numpy as np
import pytest
import torch
from PIL import Image

from litflock.common.errors import UsageError
from litflock.datamodules.hugging_face import collate_rows

BLACK_AND_WHITE = Image.fromarray(np.array([[0, 255]], np.uint8))


def palette():
    image = Image.fromarray(np.array([[1, 0]], np.uint8))
    image.putpalette([255, 255, 255, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    "image",
    [
        *(BLACK_AND_WHITE.convert(mode) for mode in ("1", "L", "RGB", "CMYK", "YCbCr")),
        BLACK_AND_WHITE.convert("RGB").convert("HSV"),
        palette(),
        palette().convert("PA"),
        *(Image.fromarray(np.array([[0, 65535]], dtype)) for dtype in ("<u2", ">u2", "i4")),
        Image.fromarray(np.array([[0, 1]], np.float32)),
    ],
    ids=lambda image: image.mode,
)
def test_black_is_zero_and_white_is_one_in_every_mode(image):
    (pixels,) = collate_rows([{"image": image}])["image"]
    torch.testing.assert_close(pixels, torch.tensor([[0.0, 1.0]]).expand_as(pixels))


def test_whole_pixels_on_an_unknown_scale_are_refused():
    with pytest.raises(UsageError, match="32-bit pixels from 0 to 255"):
        collate_rows([{"image": BLACK_AND_WHITE.convert("I")}])
