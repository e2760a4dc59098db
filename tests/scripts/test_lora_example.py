"""The LoRA example and the transformer benchmarks, on a tiny random model. Their figures are not judged here."""

import re
from unittest import mock

import peft
import pytest
import torch
import transformers

from litflock.scripts.benchmarks import gossip_lora, gossip_transformer
from litflock.scripts.benchmarks.race import Result
from litflock.scripts.examples import lora_sites


@pytest.fixture
def tiny_model(tmp_path, monkeypatch):
    monkeypatch.setattr(lora_sites, "TEST_PER_TOPIC", 1)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "of", "is", "to", "if", "return", "module"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path / "tiny")
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "tiny")
    return str(tmp_path / "tiny")


@pytest.mark.slow
def test_the_example_exports_an_adapter_that_peft_loads_as_the_sites_average(tiny_model, tmp_path, capsys, monkeypatch):
    strategies, build = [], lora_sites.GossipStrategy
    monkeypatch.setattr(
        lora_sites, "GossipStrategy", lambda **options: strategies.append(build(**options)) or strategies[0]
    )
    arguments = ["--model", tiny_model, "--steps", "4", "--out", str(tmp_path / "adapter")]
    lora_sites.main(arguments)
    assert re.search(r"Their average: accuracy [\d.]+%, loss \d", capsys.readouterr().out)
    (strategy,) = strategies
    assert strategy.fused

    base = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=8)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").state_dict()
    nodes = [strategy.node_state_dict(node) for node in range(8)]
    trained = [name for name in loaded if "lora_" in name or "modules_to_save" in name]
    assert any("lora_B" in name and loaded[name].any() for name in trained)
    for name in trained:
        torch.testing.assert_close(loaded[name], torch.stack([node[f"model.{name}"] for node in nodes]).mean(0))
    with pytest.raises(SystemExit, match="exists"):
        lora_sites.main(arguments)


def race_in_this_process(contenders, laps, fresh):
    return {name: Result([1.0] * laps, 10**9, contender(mock.Mock())) for name, contender in contenders.items()}


def test_the_lora_benchmark(tiny_model, capsys, monkeypatch):
    monkeypatch.setattr(gossip_lora, "race", race_in_this_process)
    gossip_lora.main(["--model", tiny_model, "--nodes", "3", "--tokens", "4", "--steps", "1"])
    assert re.search(r"gossip \(fused\) .*x .* GB", capsys.readouterr().out)


def test_the_transformer_benchmark(capsys, monkeypatch):
    monkeypatch.setattr(gossip_transformer, "race", race_in_this_process)
    gossip_transformer.main(["--nodes", "3", "--steps", "1"])
    assert re.search(r"auto \(fused\).*x fuse=False", capsys.readouterr().out)
