"""Eight sites fine-tune one pretrained text classifier with LoRA, though each has seen only a few of the topics.

python -m litflock.scripts.examples.lora_sites --out adapter

It needs `pip install transformers peft`, and downloads MiniLM (90 MB). The texts are sentences from the docstrings
and comments of Python's own library, and the task is to name the package. `--pooled true` trains on all sites' texts
together, for comparison.
"""

import ast
import random
import re
import sys
import sysconfig
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from litflock.config.parser import command_parser
from litflock.datamodules import NodeDataModule
from litflock.datamodules.partitioners import dirichlet_partition
from litflock.strategies import GossipStrategy

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = ["asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml"]
SITES, BATCH, TOKENS = 8, 4, 24
TRAIN_PER_TOPIC, TEST_PER_TOPIC = 200, 75


class TextClassifier(L.LightningModule):
    """Nothing in it knows of gossip."""

    def __init__(self, model: nn.Module, lr: float = 0.002) -> None:
        super().__init__()
        self.model, self.lr = model, lr

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self.model(**batch).loss

    def test_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        outputs, labels = self.model(**batch), batch["labels"]
        accuracy = (outputs.logits.argmax(1) == labels).float().mean()
        self.log_dict({"test_loss": outputs.loss, "test_acc": accuracy}, batch_size=len(labels))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 10, 1) * (1 - step / steps)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_lora(name: str) -> Any:
    """The pretrained model, frozen, with LoRA on its attention and a new head."""
    import peft
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(TOPICS), problem_type="single_label_classification"
    )
    # from_pretrained leaves it in eval mode, and Lightning would train it so, without dropout.
    return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16)).train()


def sentences(package: str) -> list[str]:
    found = set()
    for file in Path(sysconfig.get_path("stdlib"), package).rglob("*.py"):
        if "test" in file.parts[-3:]:
            continue
        source = file.read_text(encoding="utf-8")
        owners = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef | ast.ClassDef))
        comments = (block.replace("#", " ") for block in re.findall(r"(?:^ *#.*\n)+", source, re.MULTILINE))
        for text in (*filter(None, map(ast.get_docstring, owners)), *comments):
            found.update(re.split(r"(?<=\.) ", " ".join(text.split())))
    kept = sorted(each for each in found if 7 <= len(each.split()) <= 25)
    return random.Random(0).sample(kept, len(kept))


def collate(tokenizer: Any, samples: list[tuple[str, int]]) -> dict[str, Tensor]:
    """Each site pads to its own longest text."""
    texts, labels = zip(*samples, strict=True)
    tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
    return {**tokens, "labels": torch.tensor(labels)}


def skewed_sites(name: str, alpha: float, seed: int, pooled: bool) -> NodeDataModule:
    import transformers

    train, test = [], []
    for label, package in enumerate(TOPICS):
        samples = [(text, label) for text in sentences(package)]
        test += samples[:TEST_PER_TOPIC]
        train += samples[TEST_PER_TOPIC:][:TRAIN_PER_TOPIC]
    shards = dirichlet_partition([label for _, label in train], SITES, alpha=alpha, seed=seed)
    sites: Any = [[train[index] for index in shard] for shard in shards]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch_size = BATCH * SITES if pooled else BATCH
    return NodeDataModule(sites, test=test, batch_size=batch_size, collate_fn=partial(collate, tokenizer))  # type: ignore[arg-type]


def main(argv: list[str]) -> None:
    parser = command_parser("example lora_sites", __doc__)
    parser.add_argument("--model", type=str, default=MINILM, help="A name on Hugging Face, or a folder.")
    parser.add_argument("--out", type=str | None, default=None, help="A new folder for the adapter.")
    parser.add_argument("--graph", type=str, default="ring", help="Which sites talk to each other.")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--alpha", type=float, default=0.1, help="The smaller, the fewer topics a site has.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pooled", type=bool, default=False, help="Train one model on all texts instead.")
    config = parser.parse_args(argv)
    if config.out and Path(config.out).exists():
        raise SystemExit(f"{config.out} exists. Remove it, or give another --out.")

    L.seed_everything(config.seed)
    module = TextClassifier(model := with_lora(config.model))
    data = skewed_sites(config.model, config.alpha, config.seed, config.pooled)
    strategy: Any = "auto" if config.pooled else GossipStrategy(nodes=SITES, graph=config.graph)
    trainer = L.Trainer(strategy=strategy, devices=1, max_steps=config.steps, logger=False, enable_checkpointing=False)
    trainer.fit(module, data)
    if config.out:
        # After fit the module holds the average of the sites.
        model.save_pretrained(config.out)
    (scores,) = trainer.test(module, data, verbose=False)
    whose = {"": "The pooled model"} if config.pooled else {"": "The sites' models", "_consensus": "Their average"}
    for ending, name in whose.items():
        print(f"{name}: accuracy {scores['test_acc' + ending]:.1%}, loss {scores['test_loss' + ending]:.3f}")


if __name__ == "__main__":
    main(sys.argv[1:])
