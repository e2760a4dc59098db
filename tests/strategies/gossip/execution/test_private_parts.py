"""What the fused path and the nodes' state assume of Python, torch, torchmetrics and Lightning beyond their manuals."""

import io
import platform
import subprocess
import sys

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities.compile import from_compiled
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import SumMetric

from litflock.strategies.gossip.execution import bytecode, lightning_internals
from litflock.strategies.gossip.site import torch_internals as internals
from litflock.strategies.gossip.site.attributes.tables import tables_of
from litflock.strategies.gossip.site.copy_on_write import SharedValue, lazy_copy

MODES = {
    "forward differentiation": torch.autograd.forward_ad.dual_level,
    "function mode": TorchFunctionMode,
    "dispatch mode": TorchDispatchMode,
    "saved tensors": lambda: torch.autograd.graph.saved_tensors_hooks(abs, abs),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_of_torch_shows(mode):
    before = internals.torch_modes("cpu")
    with MODES[mode]():
        inside = internals.torch_modes("cpu")
    assert inside != before == internals.torch_modes("cpu")


def test_a_tensor_under_vmap_gives_its_stack_and_comes_back():
    def one_node(row):
        assert internals.torch_modes("cpu") != outside and internals.is_per_node(row)
        stack = internals.stack_of(row)
        with internals.outside_vmap():
            stack = stack.flip(0) + 0 * torch.rand(1)
        return internals.per_node(stack)

    rows, outside = torch.arange(6.0).view(2, 3), internals.torch_modes("cpu")
    with internals.quiet_fallback():
        assert torch.equal(torch.vmap(one_node, in_dims=1)(rows), rows.T.flip(0))
    assert not internals.is_per_node(rows)


def test_a_mode_sees_inside_the_body_of_attention():
    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, x, body = [], torch.ones(1, 1, 2), internals.body_of(F.multi_head_attention_forward)
    with Noting():
        body(x, x, x, 2, 1, torch.ones(6, 2), None, None, None, False, 0.0, torch.ones(2, 2), None)
    assert F.linear in seen and F.multi_head_attention_forward not in seen


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks_on_layers_show(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    getattr(layer := nn.Identity(), f"register_{kind}")(print)
    assert any(vars(layer)[name] for name in internals.LAYER_HOOKS) and not internals.has_global_hook()
    with getattr(nn.modules.module, f"register_module_{kind}")(print):
        assert internals.has_global_hook()


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_on_gradients_show(register):
    weight = nn.Parameter(torch.ones(1))
    assert not internals.has_gradient_hook(weight)
    getattr(weight, register)(print)
    assert internals.has_gradient_hook(weight)


def test_compiled_code_shows():
    in_place, module = nn.Identity(), L.LightningModule()
    assert not internals.is_compiled(in_place) and not lightning_internals.is_compiled_whole(module)
    in_place.compile()
    assert internals.is_compiled(in_place) and internals.is_compiled(torch.compile(nn.Identity()))
    assert internals.is_compiled_function(torch.compile(lambda x: x))
    assert not internals.is_compiled_function(torch.compiler.disable(lambda x: x))
    assert lightning_internals.is_compiled_whole(from_compiled(torch.compile(module)))


def test_where_layers_modules_and_metrics_keep_their_state():
    layer = nn.Sequential(nn.BatchNorm1d(1))
    assert "0" in layer._modules and "weight" in layer[0]._parameters and "running_mean" in layer[0]._buffers
    assert lightning_internals.WITHOUT_TRAINER.items() <= vars(L.LightningModule()).items()
    assert callable(torch.mps._get_default_mps_generator)
    is_reset = tables_of(metric := SumMetric(), "")[0].is_reset
    with pytest.warns(UserWarning, match="before the ``update``"):
        metric.compute()
    assert not is_reset()
    metric.reset()
    assert is_reset()


def test_edits_and_users_of_a_storage_are_counted():
    tensor = torch.zeros(2)
    assert internals.edit_count(tensor) < internals.edit_count(tensor.add_(1))
    assert internals.is_only_user_of_storage(tensor)
    view = tensor.numpy()
    assert not internals.is_only_user_of_storage(tensor) and not tensor.untyped_storage().resizable()
    copy = lazy_copy(tensor)
    view += 1
    assert (tensor.tolist(), copy.tolist()) == ([2, 2], [1, 1])


def test_a_tensor_from_a_file_or_from_numpy_can_be_held_once_and_written_to():
    torch.save(torch.zeros(2), file := io.BytesIO())
    for live in torch.load(io.BytesIO(file.getvalue())), torch.from_numpy(np.zeros(2)):
        known = SharedValue(live)
        assert not known.may_differ_from(live)
        assert known.may_differ_from(live.add_(1)) and known.value.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("body", "sets", "handles"),
    [
        ("own = x; return [own + each for each in x]", False, False),
        ("global A; A = 1", True, False),
        ("global A; del A", True, False),
        ("nonlocal cell; cell = 1", True, False),
        ("return lambda: (lambda: [cell for _ in x])", False, False),
        ("def inner():\n   nonlocal cell; cell = 1", True, False),
        ("try: x()\n  except E: pass", False, True),
        ("with x: pass", False, True),
        ("match x:\n   case []: pass", False, True),
    ],
)
def test_bytecode_tells_what_a_function_does(body, sets, handles):
    if sys.version_info < (3, 11) and body.startswith("with"):
        pytest.skip("A sealed thing cannot be entered, so `with` needs no check.")
    exec(f"def outer(cell):\n def function(x):\n  {body}\n return function", scope := {})
    code = scope["outer"](0).__code__
    assert (bytecode.sets_outside_variables(code), bytecode.handles_errors_or_matches(code)) == (sets, handles)


@pytest.mark.parametrize(
    ("body", "mentions", "returns"),
    [
        ("print(other)", False, False),
        ("if other: return", False, False),
        ("print(other, batch)", True, False),
        ("print([batch for _ in other])", True, False),
        ("if other: return -1", False, True),
        ("return -1 if other else None", False, True),
        ("return other or None", False, True),
        ("return other(batch)", True, True),
    ],
)
def test_bytecode_tells_what_a_hook_reads_and_returns(body, mentions, returns):
    exec(f"def hook(batch, other):\n    {body}", scope := {})
    code = scope["hook"].__code__
    assert (bytecode.mentions_variable(code, "batch"), bytecode.may_return_a_value(code)) == (mentions, returns)


def test_bytecode_tells_the_names_in_a_function():
    code = (lambda x: [np.sum(each.weight, "bias") for each in x]).__code__
    assert bytecode.globals_in(code) == {"np"} and bytecode.names_in(code) >= {"np", "sum", "weight", "bias"}


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is tuned.")
def test_glibc_keeps_freed_memory_once_it_is_told_to():
    from litflock.strategies.gossip.execution import memory

    code = f"""
import resource, runpy, sys
if sys.argv[1] == "tuned":
    runpy.run_path({memory.__file__!r})["reuse_freed_memory"]()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [bytearray(2**20) for _ in range(50)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    tuned, plain = (int(subprocess.check_output([sys.executable, "-c", code, way], env={})) for way in ("tuned", ""))
    assert tuned < plain / 10
