import json

import pytest
from image_files import write_cifar, write_tree

from litflock.lit_models import LitResNet
from litflock.scripts.cli import main


@pytest.mark.parametrize(
    ("recipe", "dataset", "classes", "stem", "weight_decay"),
    [
        ("cifar10-resnet18", [], 10, 3, 5e-4),
        ("imagenet-resnet18", [], 3, 7, 1e-4),
        ("imagenet-resnet50", ["--dataset", "imagenet:image_size=65"], 3, 7, 1e-4),
    ],
)
def test_a_recipe_trains_a_network_that_follows_the_files(tmp_path, recipe, dataset, classes, stem, weight_decay):
    (write_cifar if recipe.startswith("cifar") else write_tree)(tmp_path / "set")
    short = ["--batch_size", "2", "--workers", "0", "--epochs", "1", "--trainer.limit_train_batches", "1"]
    main(["train", "--recipe", recipe, *dataset, *short, "--data_dir", "set", "--out", "run", "--accelerator", "cpu"])
    assert json.loads((tmp_path / "run/results.json").read_text())["config"]["weight_decay"] == weight_decay
    network = LitResNet.load_from_checkpoint(next((tmp_path / "run").rglob("*.ckpt"))).network
    assert (network.fc.out_features, network.conv1.kernel_size) == (classes, (stem, stem))


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_bad_image_ends_the_command_with_a_short_message(tmp_path, capsys, workers):
    (write_tree(tmp_path / "set") / "train/n02/empty.jpg").touch()
    flags = ["--dataset", "folder:image_size=16", "--data_dir", "set", "--arch", "lenet5", "--workers", workers]
    with pytest.raises(SystemExit) as ended:
        main(["train", *flags, "--out", "run", "--quiet"])
    message = capsys.readouterr().err
    assert ended.value.code == 2
    assert "n02/empty.jpg: the file is empty" in message
    assert "Traceback" not in message
