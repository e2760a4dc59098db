import numpy as np
import pytest
from PIL import Image

from litflock.scripts.benchmarks.like_pooled import cifar


@pytest.mark.slow
def test_pooled_and_shared_training_both_learn_two_colours(monkeypatch, tmp_path, capsys):
    noise = np.random.default_rng(0)
    for part, count in ("train", 64), ("test", 8):
        for name, colour in {"red": (200, 0, 0), "blue": (0, 0, 200)}.items():
            (folder := tmp_path / part / name).mkdir(parents=True)
            for index in range(count):
                Image.fromarray((noise.integers(50, size=(8, 8, 3)) + colour).astype("u1")).save(
                    folder / f"{index}.png"
                )
    monkeypatch.setattr(cifar, "NODES", 2)
    monkeypatch.setattr(cifar, "silence_process", lambda: None)
    monkeypatch.setattr(cifar, "SETTINGS", {"resnet8": cifar.Setting(8, 40, {"lr": 0.05})})
    cifar.main(["--data_dir", str(tmp_path), "--alphas", "0.1"])
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["100.0%"] * 2
