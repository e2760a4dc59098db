from pathlib import Path

import pytest
import yaml
from image_files import write_cifar, write_fashion_mnist, write_tree
from train_jobs import settings_of, train

from litflock.scripts.cli import main
from litflock.scripts.recipes import TRAINING
from litflock.strategies.gossip.graphs import build_topology

WRITERS = {
    "fmnist": write_fashion_mnist,
    "cifar10": write_cifar,
    "cifar100": lambda folder: write_cifar(folder, classes=100),
    "imagenette": write_tree,
    "imagenet": write_tree,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING)
def test_every_recipe_trains_on_files_in_its_format(name):
    recipe = settings_of(["--recipe", name])
    WRITERS[recipe.dataset](Path("files"))
    smaller = f"--dataset {recipe.dataset}:image_size=32" if recipe.dataset.startswith("image") else ""
    if recipe.strategy == "gossip":
        assert build_topology(recipe.graph, recipe.nodes).spectral_gap > 0
        smaller += " --nodes 2 --graph ring --final_rounds 0"
    results = train(f"--recipe {name} --data_dir files --batch_size 2 --workers 0 --trainer.max_steps 2 {smaller}")
    assert results["steps"] == 2 and results["history"][-1]["metrics"]["train/loss"] > 0
    assert results["config"]["algorithm"] == recipe.algorithm


def test_the_list_describes_every_recipe(capsys):
    main(["train", "--list_recipes"])
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert listed == {name: yaml.safe_load(path.read_text())["description"] for name, path in TRAINING.items()}
