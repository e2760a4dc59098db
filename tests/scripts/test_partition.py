import csv
from pathlib import Path

import pytest
import torch
from PIL import Image
from train_jobs import TINY, refusal, train, weights

from litflock.scripts.cli import main

DATA = TINY.split()[:2]


def test_a_saved_split_trains_as_its_flags_do(capsys):
    main(["partition", *DATA, "--nodes", "4", "--alpha", "0.1", "--seed", "2", "--out", "split"])
    assert "4 nodes with 24 samples each" in capsys.readouterr().out
    assert Image.open("split/partition.png").width > 500
    direct = train(f"{TINY} --nodes 4 --alpha 0.1 --seed 2 --epochs 1", "direct")
    train(f"{TINY} --partition split/partition.json --seed 2 --epochs 1")
    assert torch.equal(weights("run"), weights("direct"))
    with Path("split/class_counts.csv").open() as file:
        counts = [int(row["samples"]) for row in csv.DictReader(file)]
    assert counts == [count for row in direct["partition"]["class_counts"] for count in row]

    assert "--overwrite" in refusal(capsys, "partition --out split")
    saved = f"train {TINY} --partition split/partition.json"
    assert "has 4 nodes, not 5" in refusal(capsys, f"{saved} --seed 2 --nodes 5")
    assert "made for other data" in refusal(capsys, f"{saved} --seed 2 --val_split 0.5")


@pytest.mark.parametrize(
    ("partition", "sizes"),
    [("iid", "32"), ("classes:classes_per_node=1", "32"), ("proportions:proportions=[1,2,3]", "16 to 48")],
)
def test_other_partitions(capsys, partition, sizes):
    main(["partition", *DATA, "--nodes", "3", "--partition", partition])
    assert f"3 nodes with {sizes} samples each" in capsys.readouterr().out


def test_a_dirichlet_partition_needs_its_alpha(capsys):
    assert "needs --alpha" in refusal(capsys, "partition --dataset synthetic --partition dirichlet-unequal")
