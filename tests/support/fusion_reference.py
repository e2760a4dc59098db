"""Fusion against the thing that it replaces: separate copies of a network, run one by one."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from litflock.strategies.gossip.execution import compiler
from litflock.strategies.gossip.execution.fx import FusedNetwork

needs_gcc = pytest.mark.skipif(not compiler.can_compile(), reason="needs gcc")


class Custom(nn.Module):
    """A network whose forward is `function(self, x)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Streams:
    """One random stream per node."""

    def __init__(self, nodes, device="cpu"):
        self.random = torch.random if torch.device(device).type == "cpu" else torch.cuda
        self.states = [torch.Generator(device).manual_seed(100 + node).get_state() for node in range(nodes)]

    @contextmanager
    def __call__(self, node):
        outside = self.random.get_rng_state()
        self.random.set_rng_state(self.states[node])
        yield
        self.states[node] = self.random.get_rng_state()
        self.random.set_rng_state(outside)


def distinct_copies(network, nodes):
    copies = [copy.deepcopy(network) for _ in range(nodes)]
    with torch.no_grad():
        for one in copies:
            for tensor in (*one.parameters(), *one.buffers()):
                if tensor.is_floating_point():
                    tensor.mul_(1 + 0.2 * torch.rand_like(tensor)).add_(0.02 * torch.rand_like(tensor))
    return copies


def named_tensors(network):
    return dict([*network.named_parameters(remove_duplicate=False), *network.named_buffers(remove_duplicate=False)])


def stack(copies):
    """Strided views into wider rows, as the strategy hands them over. Tied names share a tensor."""
    each, by_identity, tensors = [named_tensors(one) for one in copies], {}, {}
    for name, first in each[0].items():
        if id(first) not in by_identity:
            rows = first.new_zeros(len(copies), first.numel() + 3)
            view = rows[:, 1:-2].view(len(copies), *first.shape)
            view.copy_(torch.stack([own[name].detach() for own in each]))
            by_identity[id(first)] = view.detach().requires_grad_(first.requires_grad)
        tensors[name] = by_identity[id(first)]
    return tensors


def assert_matches_loop(network, inputs, fused=None, tolerance=1e-9):
    """Outputs, gradients, buffers and random streams all equal those of separate copies."""
    nodes = len(inputs)
    fused = fused or FusedNetwork(network)
    copies = distinct_copies(network, nodes)
    tensors, loop_streams, fused_streams = stack(copies), Streams(nodes, inputs.device), Streams(nodes, inputs.device)
    outputs = []
    for node, one in enumerate(copies):
        with loop_streams(node):
            outputs.append(one(inputs[node]))
    expected, actual = torch.stack(outputs), fused(inputs, tensors, fused_streams)

    def assert_close(got, wanted, what):
        scale = max(wanted.abs().max().item(), 1)
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * scale, msg=lambda text: f"{what}: {text}")

    assert_close(actual, expected, "outputs")
    if expected.requires_grad:
        direction = torch.randn_like(expected)
        expected.backward(direction)
        actual.backward(direction)
    each = [named_tensors(one) for one in copies]
    for name, tensor in tensors.items():
        assert_close(tensor.detach(), torch.stack([own[name].detach() for own in each]), name)
        assert (tensor.grad is None) == (each[0][name].grad is None), name
        if tensor.grad is not None:
            assert_close(tensor.grad, torch.stack([own[name].grad for own in each]), f"gradient of {name}")
    assert all(map(torch.equal, loop_streams.states, fused_streams.states))


def ran(name, output):
    """Whether an autograd function with `name` in its name led to `output`."""
    waiting = [output.grad_fn]
    while waiting:
        if name in (step := waiting.pop()).name():
            return True
        waiting += [earlier for earlier, _ in step.next_functions if earlier]
    return False


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
