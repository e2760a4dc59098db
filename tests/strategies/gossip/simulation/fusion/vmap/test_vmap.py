"""Networks that fx cannot trace train under vmap as they do in the loop."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
from fusion_reference import needs_gcc
from plain_gossip import (
    BATCH,
    Classifier,
    PlainGossip,
    Shards,
    Transformer,
    assert_close,
    gossip,
    node_states,
    tokens,
    train_loader,
)
from tiny_transformers import LONGEST, WORDS, Wrapper, bert, gpt2, llama, text_loader, with_lora
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from litflock.common.errors import UsageError
from litflock.strategies.gossip.simulation.fusion.vmap import kernels, method, rules

NODES = 4


@pytest.fixture
def passes(monkeypatch):
    """The number of nodes in each fused training pass, and whether it was padded."""
    seen, real = [], method.VmapMethod._pass

    def noting(self, group, padding):
        done = real(self, group, padding)
        if group.steps.is_training:
            seen.append((len(group.calls), padding is not None))
        return done

    monkeypatch.setattr(method.VmapMethod, "_pass", noting)
    return seen


def assert_equals_loop(build, loader, tolerance=1e-10, fuse=True, **options):
    options = {"max_epochs": 1, "limit_val_batches": 1, "num_sanity_val_steps": 0, **options}
    fused, looped = (
        gossip(build(), loader, loader, strategy={"nodes": NODES, "fuse": each}, **options) for each in (fuse, False)
    )
    assert_close(node_states(fused), node_states(looped), tolerance)
    assert_close(fused.callback_metrics, looped.callback_metrics, max(tolerance, 1e-6))
    return fused


@dataclass(frozen=True)
class Scores:
    logits: torch.Tensor
    extras: dict


class Attention(nn.Module):
    """By hand, with RMSNorm, a mask, an embedding tied to the head, and a dataclass for a result."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.project = nn.Embedding(WORDS, 8, padding_idx=0), nn.RMSNorm(8), nn.Linear(8, 24)
        self.head, self.unused = nn.Linear(8, WORDS), nn.Linear(8, 1)
        self.head.weight = self.embed.weight

    def forward(self, ids, *, mask, scale=1.0):
        x = self.embed(ids)
        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        weights = (query @ key.mT * scale).masked_fill(mask[:, None] == 0, -torch.inf).softmax(-1)
        x = x + F.dropout(weights, 0.2, self.training) @ value
        return Scores(self.head(x), {"unused": self.unused(x), "count": 3})


def attention_loss(model, batch):
    scores = model(batch["input_ids"], mask=batch["attention_mask"], scale=0.3)
    return F.cross_entropy(scores.logits[:, 0], batch["labels"]) * scores.extras["count"]


class Encoder(nn.Module):
    def __init__(self, pools_padding=False):
        super().__init__()
        self.embed, self.head, self.pools_padding = nn.Embedding(WORDS, 8), nn.Linear(8, 3), pools_padding
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, ids, padding_mask):
        states = self.encoder(self.embed(ids), src_key_padding_mask=padding_mask)
        return self.head(states.mean(1) if self.pools_padding else states[:, 0])


def encoder_loss(model, batch):
    return F.cross_entropy(model(batch["input_ids"], batch["attention_mask"] == 0), batch["labels"])


def logits_loss(model, batch):
    """transformers computes a language model's own loss in float32."""
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])


TEXT = {
    "by hand": (partial(Wrapper, Attention, attention_loss), False, 1e-10),
    "nn.TransformerEncoder": (partial(Wrapper, Encoder, encoder_loss), False, 1e-10),
    "BERT": (partial(Wrapper, bert), False, 1e-10),
    "BERT with LoRA": (partial(Wrapper, lambda: with_lora(bert())), False, 1e-10),
    "GPT-2": (partial(Wrapper, gpt2, logits_loss), True, 1e-10),
    "Llama": (partial(Wrapper, llama), True, 1e-5),
}


@pytest.mark.parametrize("name", TEXT)
def test_text_of_unequal_length_is_padded_into_one_pass(name, passes):
    build, per_token, tolerance = TEXT[name]
    assert_equals_loop(build, text_loader(NODES, shortest=4, per_token=per_token), tolerance)
    assert len(passes) >= 3
    assert all(count > 1 and is_padded for count, is_padded in passes)


@needs_gcc
@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2")
@pytest.mark.parametrize("name", ["nn.TransformerEncoder", "BERT", "GPT-2"])
def test_in_float32_the_c_kernels_run_and_agree_with_the_loop(name, passes, monkeypatch):
    build, per_token, _ = TEXT[name]
    ran, real = set(), kernels.call
    monkeypatch.setattr(kernels, "call", lambda function, *args: ran.add(function.__name__) or real(function, *args))

    def without_dropout_in_attention():
        module = build(dtype=torch.float32)
        for layer in module.modules():
            if isinstance(layer, nn.MultiheadAttention):
                layer.dropout = 0.0
            elif "Attention" in type(layer).__name__:
                for part in filter(lambda part: isinstance(part, nn.Dropout), layer.children()):
                    part.p = 0.0
        # Adam would blow up the rounding errors of a gradient that is 0, as that of the keys' bias is.
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
        return module

    assert_equals_loop(without_dropout_in_attention, text_loader(NODES, shortest=4, per_token=per_token), 1e-4)
    assert len(passes) >= 3 and {"attend_backward", "layer_norm_backward"} <= ran


def test_padding_that_would_change_the_result_is_not_used(passes):
    build = partial(Wrapper, partial(Encoder, pools_padding=True), encoder_loss)
    assert_equals_loop(build, text_loader(NODES, shortest=LONGEST - 2))
    assert passes
    assert not any(is_padded for _, is_padded in passes)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_nodes_with_and_without_padding_take_their_own_side_of_the_mask_shortcut(attention, passes):
    loader = text_loader(NODES, shortest=LONGEST - 1, pad_to=LONGEST)
    shards = loader.dataset.node_datasets
    shards[0][:], shards[2][:] = (
        [F.pad(text, (0, LONGEST - len(text)), value=5) for text in shards[n]] for n in (0, 2)
    )
    shards[1][:], shards[3][:] = ([text[:7] for text in shards[n]] for n in (1, 3))
    assert_equals_loop(
        partial(Wrapper, partial(bert, attn_implementation=attention)), loader, accumulate_grad_batches=2
    )
    assert sum(count for count, _ in passes) == 3 * NODES
    assert attention == "eager" or set(passes) == {(2, False)}


def vit_of_transformers():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(image_size=6, patch_size=3, num_channels=1, num_labels=3, **sizes)
    config.problem_type = "single_label_classification"
    return transformers.ViTForImageClassification(config)


def vit_of_timm():
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(6, 3, 1, 3, embed_dim=8, depth=2, num_heads=2, drop_path_rate=0.3, proj_drop_rate=0.1)


@pytest.mark.parametrize(
    "build",
    [
        partial(Wrapper, vit_of_transformers, lambda model, batch: model(pixel_values=batch[0], labels=batch[1]).loss),
        partial(Wrapper, vit_of_timm, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])),
    ],
    ids=["transformers", "timm"],
)
def test_vision_transformers(build, passes):
    assert assert_equals_loop(build, train_loader(nodes=NODES), fuse="auto").strategy.fused
    assert passes == [(NODES, False)] * 3


def test_a_network_that_sets_an_attribute_in_its_first_call_loops_for_one_batch(passes):
    assert_equals_loop(partial(Wrapper, partial(bert, problem_type=None)), text_loader(NODES))
    assert passes == [(NODES, False)] * 2


def test_hidden_states_of_transformers(passes):
    def loss(model, batch):
        outputs = model(**batch, output_hidden_states=True)
        assert len(outputs.hidden_states) == 2
        return outputs.loss + outputs.hidden_states[0][:, :, 0].square().mean()

    assert_equals_loop(partial(Wrapper, bert, loss), text_loader(NODES))
    assert passes == [(NODES, False)] * 2


def test_against_separate_plain_models():
    trainer = gossip(Classifier(Transformer), train_loader(tokens))
    assert trainer.strategy.fused
    assert_close(node_states(trainer), PlainGossip(Classifier(Transformer), train_loader(tokens)).run().states)


class Variational(nn.Module):
    """Noise, BatchNorm, a buffer that is assigned anew, a tie under `max`, and two results."""

    def __init__(self):
        super().__init__()
        self.encode, self.norm, self.decode = nn.Linear(36, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        code = self.norm(self.encode(x.flatten(1)))
        if self.training:
            self.level = 0.9 * self.level + 0.1 * code.detach().std()
        noisy = code + torch.randn_like(code) * torch.rand(4) + torch.cat([code, code]).max()
        return self.decode(F.dropout(noisy, 0.2, self.training, inplace=True)), code


def variational_loss(model, batch):
    logits, code = model(batch[0])
    return F.cross_entropy(logits, batch[1]) if batch[0].sum() > 0 else code.abs().mean()


def test_noise_buffers_and_outputs_that_only_some_nodes_use(passes):
    assert_equals_loop(partial(Wrapper, Variational, variational_loss), train_loader(nodes=NODES))
    # One more for the trial that shows this step to need the nodes' turns.
    assert passes == [(NODES, False)] * 4


def test_an_encoder_is_fused_under_a_head_of_the_modules_own(passes):
    class WithHead(Wrapper):
        def __init__(self):
            super().__init__(partial(bert, "BertModel"))
            self.head = nn.Linear(8, 3).double()
            self.loss = None

        def training_step(self, batch, batch_idx):
            states = self.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
            return F.cross_entropy(self.head(states[:, 0]), batch["labels"])

    assert_equals_loop(WithHead, text_loader(NODES), limit_val_batches=0)
    assert passes == [(NODES, False)] * 4


def test_a_bfloat16_base_with_float32_adapters_runs_once_over_all_samples(passes, monkeypatch):
    def build():
        return Wrapper(lambda: with_lora(bert().bfloat16(), task_type=None), dtype=None)

    def noting(self, func, input, weight, bias=None):
        if weight.dtype == torch.bfloat16:
            base_is_per_node.add(rules.is_per_node(weight))
        return rules.NodeRules.linear(self, func, input, weight, bias)

    base_is_per_node = set()
    monkeypatch.setitem(rules._RULES, F.linear, noting)
    assert_equals_loop(build, text_loader(NODES), tolerance=0.03)
    assert passes == [(NODES, False)] * 3
    assert base_is_per_node == {False}


def test_bf16_mixed_with_a_loss_inside_the_network(passes):
    build = partial(Wrapper, lambda: with_lora(bert()), dtype=torch.float32)
    assert_equals_loop(build, text_loader(NODES), tolerance=0.03, precision="bf16-mixed")
    assert passes == [(NODES, False)] * 3


def test_gradient_checkpointing_of_transformers_is_not_dropped():
    def build():
        model = bert()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
        return model

    with pytest.raises(UsageError, match=r"checkpointing|_NoopSaveInputs"):
        gossip(Wrapper(build), text_loader(NODES), strategy={"nodes": NODES, "fuse": True})


def test_a_rule_that_disagrees_with_the_plain_network_is_caught(monkeypatch):
    monkeypatch.setitem(rules._RULES, F.dropout, lambda self, func, input, **options: input)
    with pytest.raises(UsageError, match="other results"):
        gossip(Classifier(Transformer), train_loader(tokens), strategy={"fuse": True})


def test_a_bug_in_a_rule_is_raised(monkeypatch):
    monkeypatch.setattr(rules, "stack_of", lambda tensor: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        gossip(Classifier(Transformer), train_loader(tokens))


def test_a_word_out_of_range_is_an_error_and_not_a_neighbours_row():
    shards = [tokens(3 * BATCH, node) for node in range(5)]
    shards[1].tensors[0][-1, 0] = 7
    with pytest.raises(IndexError):
        gossip(Classifier(Transformer), DataLoader(Shards(shards), BATCH))
