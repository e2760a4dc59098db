"""A small transformer that predicts the next byte of Debian's fortunes, one language a site."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from litflock.common.errors import UsageError
from litflock.datamodules import NodeDataModule
from litflock.lit_models.schedules import named_scheduler

PACKAGES = ("fortunes", *(f"fortunes-{language}" for language in ("de", "ru", "pl", "it", "cs", "es", "br")))
CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 4, 2
NODE_BATCH, STEPS, TEST_WINDOWS = 8, 900, 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class ByteModel(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        return self.layers(self.bytes(text) + self.places)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        (windows,) = batch
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("test/loss", self.training_step(batch, batch_idx), batch_size=len(batch[0]))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), lr=0.005)
        scheduler = named_scheduler("cosine", optimizer, self.trainer, warmup=0.05)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def read_windows(folder: Path) -> Tensor:
    """A package's text, without its offensive part, as windows that do not overlap, in a fixed random order."""
    files = [
        file
        for file in sorted((folder / "usr/share/games/fortunes").rglob("*"))
        if file.is_file() and not file.is_symlink() and file.suffix != ".dat" and "off" not in file.parts
    ]
    text = b"".join(file.read_bytes() for file in files)
    if len(text) < (CONTEXT + 1) * (NODE_BATCH * STEPS + 2 * TEST_WINDOWS):
        raise UsageError(
            f"{folder} does not hold Debian's package {folder.name}. Get it with `apt-get download {folder.name}`, "
            f"and unpack it with `dpkg-deb -x {folder.name}_*.deb {folder}`."
        )
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT + 1)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))].long()


def text_task(fortunes: Path, pooled: bool, held_out: bool = False) -> tuple[LightningModule, LightningDataModule]:
    """Every site holds one epoch of `STEPS` batches, and the test set holds all languages in equal shares.

    With `held_out`, which is for tuning, other windows take the test set's place.
    """
    languages = [read_windows(fortunes / package) for package in PACKAGES]
    sites = [each[: NODE_BATCH * STEPS] for each in languages]
    scored = slice(-2 * TEST_WINDOWS, -TEST_WINDOWS) if held_out else slice(-TEST_WINDOWS, None)
    test = TensorDataset(torch.cat([each[scored] for each in languages]))
    train = [TensorDataset(each) for each in ([torch.cat(sites)] if pooled else sites)]
    return ByteModel(), NodeDataModule(train, batch_size=NODE_BATCH * (len(sites) if pooled else 1), test=test)
