"""What vmap alone would refuse, get wrong or do slowly: random numbers, branches on values, and the heavy layers."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from litflock.strategies.gossip.execution.errors import NotFusable, attempt
from litflock.strategies.gossip.execution.structure import flatten
from litflock.strategies.gossip.simulation.fusion.vmap import kernels
from litflock.strategies.gossip.simulation.fusion.vmap.padding import Lengths
from litflock.strategies.gossip.site.torch_internals import (
    body_of,
    current_level,
    is_per_node,
    outside_vmap,
    per_node,
    stack_of,
)

Function = Callable[..., Any]
NodeRandom = Callable[[int], AbstractContextManager[Any]]

FAILED = "torch.vmap cannot run the network"
_ATTENTION_LAYER = body_of(F.multi_head_attention_forward)


class BranchesDiffer(BaseException):
    """The nodes take different sides of an `if`. Not an Exception, so that the network's own handlers let it pass."""

    def __init__(self, answers: Sequence[Hashable]) -> None:
        self.answers = answers


class NodeRules(TorchFunctionMode):
    """Sees each torch function that the network calls inside vmap.

    Args:
        count: The number of nodes.
        random: Inside `with random(i):`, torch's generators are node i's.
        lengths: Each node's own length, where the inputs are padded.
        on_show: The `id` of each tensor that is one node's alone, and that the network must not reach.
    """

    def __init__(self, count: int, random: NodeRandom, lengths: Lengths | None, on_show: Collection[int]) -> None:
        super().__init__()
        self._count = count
        self._random = random
        self._lengths = lengths
        self._on_show = on_show
        self._level = current_level()
        #: The elements that one node's linear layers, and its convolutions, have put out.
        self.linear_outputs = self.convolution_outputs = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(each) in self._on_show for each in args):
            raise NotFusable("the network's forward reaches its weights other than by attribute")
        rule = _RULES.get(func)
        if rule is None or current_level() != self._level:
            return attempt(FAILED, func, *args, **(kwargs or {}))
        return rule(self, func, *args, **(kwargs or {}))

    def node_by_node(self, func: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        """The very call that each node would make alone, on its own random stream and without padding."""
        tensors, structure = flatten((args, kwargs))
        stacks = [stack_of(each) if is_per_node(each) else None for each in tensors]
        lengths = self._lengths
        results = []
        dims = [
            lengths.dims_of((func.__name__, place), each.shape) if lengths else () for place, each in enumerate(tensors)
        ]
        with outside_vmap():
            rows = [
                [each] * self._count if stack is None else stack.unbind()
                for each, stack in zip(tensors, stacks, strict=True)
            ]
            for row in range(self._count):
                own = [each[row] for each in rows]
                if lengths:
                    own = [lengths.unpad(row, each, own_dims) for each, own_dims in zip(own, dims, strict=True)]
                own_args, own_kwargs = structure.build(own)
                with self._random(row):
                    result = attempt(FAILED, func, *own_args, **own_kwargs)
                results.append(lengths.pad(result, dims[0]) if lengths and dims else result)
            stacked = _stack_in_memory_order(results)
        return per_node(stacked)

    def random_in_place(self, func: Function, target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        def on_a_copy(own: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return attempt(FAILED, func, own.clone(), *args, **kwargs)

        return attempt(FAILED, target.copy_, self.node_by_node(on_a_copy, target, *args, **kwargs))

    def dropout(
        self, func: Function, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or p == 0:
            return input
        shape, dtype = input.shape, input.dtype
        if func is F.dropout and input.is_cpu and input.is_contiguous() and p < 1 and not (inplace or self._lengths):
            # What torch does on a CPU, with no copy of the results into a stack.
            with outside_vmap():
                masks = torch.empty(self._count, *shape, dtype=dtype)
                for row, mask in enumerate(masks):
                    with self._random(row):
                        mask.bernoulli_(1 - p)
            return input * per_node(masks.div_(1 - p))
        return (self.random_in_place if inplace else self.node_by_node)(func, input, p, training, inplace)

    def read(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A Python value from tensors. The network can go on only if it is the same for all nodes."""
        tensors, structure = flatten((args, kwargs))
        if not any(map(is_per_node, tensors)):
            return attempt(FAILED, func, *args, **kwargs)
        stacks = [self._stack(each).detach().cpu() for each in tensors]
        calls = (structure.build([stack[row] for stack in stacks]) for row in range(self._count))
        answers = [attempt(FAILED, func, *own_args, **own_kwargs) for own_args, own_kwargs in calls]
        if all(answer == answers[0] for answer in answers[1:]):
            return answers[0]
        if isinstance(answers[0], bool):
            raise BranchesDiffer(answers)
        raise NotFusable("the network turns a tensor into a Python number that differs between nodes")

    def linear(self, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            return attempt(FAILED, F.linear, input, weight, bias)
        if is_per_node(weight):
            rows = self._stack(input).reshape(self._count, -1, input.shape[-1])
            weights = stack_of(weight)
            biases = None if bias is None else self._stack(bias)
            if (product := _compiled(kernels.linear, rows, weights, biases)) is None:
                product = rows.bmm(weights.mT) if biases is None else torch.baddbmm(biases[:, None], rows, weights.mT)
            output = per_node(product.view(self._count, *input.shape[:-1], len(weight)))
        elif is_per_node(input) and not is_per_node(bias):
            # A weight that the nodes hold once meets all of their samples in one product.
            output = per_node(F.linear(stack_of(input), weight, bias))
        else:
            output = attempt(FAILED, F.linear, input, weight, bias)
        self.linear_outputs += output.numel()
        return output

    def addmm(self, func: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        """GPT-2's linear layer."""
        if kwargs or len(args) != 3:
            return attempt(FAILED, func, *args, **kwargs)
        return self.linear(func, args[1], args[2].mT, args[0])

    def convolution(self, func: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        output = attempt(FAILED, func, *args, **kwargs)
        self.convolution_outputs += output.numel()
        return output

    def layer_norm(
        self,
        func: Function,
        input: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Tensor:
        if is_per_node(input) and not is_per_node(weight) and not is_per_node(bias):
            return per_node(func(stack_of(input), normalized_shape, weight, bias, eps))
        if weight is not None and bias is not None:
            stacks = (self._stack(each) for each in (input, weight, bias))
            if normalized_shape == weight.shape and (done := _compiled(kernels.layer_norm, *stacks, eps)) is not None:
                return per_node(done)
            normalized = attempt(FAILED, func, input, normalized_shape, None, None, eps)
            return torch.addcmul(bias, normalized, weight).to(normalized.dtype)
        return attempt(FAILED, func, input, normalized_shape, weight, bias, eps)

    def embedding(self, func: Function, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not is_per_node(weight):
            return attempt(FAILED, func, input, weight, *args, **kwargs)
        # vmap joins the tables, so that an index out of range reads a neighbour's row, and padding_idx is lost.
        pairs = zip(self._stack(input), stack_of(weight), strict=True)
        return per_node(torch.stack([func(indices, table, *args, **kwargs) for indices, table in pairs]))

    def attention(
        self,
        func: Function,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if dropout_p or not (query.dim() == key.dim() == value.dim() == 4 and len(query) == len(key) == len(value)):
            return self.node_by_node(func, query, key, value, attn_mask, dropout_p, is_causal, **options)
        # The nodes' samples as one batch, since the fast kernels take four dimensions and no more.
        if attn_mask is not None and (is_per_node(attn_mask) or attn_mask.dim() == 4):
            mask = attn_mask[(None,) * (4 - attn_mask.dim())]
            attn_mask = self._stack(mask.expand(len(query), -1, -1, -1)).flatten(0, 1)
        joined = [self._stack(each).flatten(0, 1) for each in (query, key, value)]
        if (done := _compiled(kernels.attention, *joined, attn_mask, is_causal, options.get("scale"))) is None:
            done = func(*joined, attn_mask, 0.0, is_causal, **options)
        return per_node(done.unflatten(0, (self._count, -1)))

    def gelu(self, func: Function, input: Tensor, approximate: str = "none") -> Tensor:
        done = _compiled(kernels.gelu, stack_of(input)) if is_per_node(input) and approximate == "none" else None
        return attempt(FAILED, func, input, approximate=approximate) if done is None else per_node(done)

    def attention_layer(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return attempt(FAILED, _ATTENTION_LAYER, *args, **kwargs)

    def cross_entropy(self, func: Function, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        """The usual form, with the nodes' rows as one batch. vmap's own takes twice as long."""
        is_usual = is_per_node(input) and input.dim() == 2 and target.shape == input.shape[:1]
        is_usual &= input.dtype in (torch.float32, torch.float64) and options["reduction"] == "mean"
        if not is_usual or any(options[name] is not None for name in ("weight", "size_average", "reduce")):
            return self.cast_first(func, input, target, **options)
        rows = stack_of(input).flatten(0, 1)
        targets = self._stack(target)
        ignored = options["ignore_index"]
        losses = None
        if not options["label_smoothing"]:
            losses = _compiled(kernels.cross_entropy, rows, targets.flatten(), ignored)
        if losses is None:
            losses = attempt(FAILED, func, rows, targets.flatten(), **{**options, "reduction": "none"})
        return per_node(losses.view(targets.shape).sum(1) / (targets != ignored).sum(1))

    def cast_first(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        """vmap takes these apart before autocast sees them. It would run a loss in float32, and einsum in half."""

        def cast(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64):
                return value
            if not torch.is_autocast_enabled(device := value.device.type):
                return value
            return value.to(torch.get_autocast_dtype(device) if func is torch.einsum else torch.float32)

        return attempt(FAILED, func, *map(cast, args), **{key: cast(value) for key, value in kwargs.items()})

    def extreme(self, func: Function, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            # vmap would give a tie's whole gradient to one element.
            return getattr(torch, f"a{func.__name__}")(args[0])
        return attempt(FAILED, func, *args, **kwargs)

    def requires_grad(self, func: Function, tensor: Tensor) -> bool:
        return (stack_of(tensor) if is_per_node(tensor) else tensor).requires_grad

    def refuse(self, func: Function, /, *args: Any, **kwargs: Any) -> None:
        raise NotFusable(f"the network calls {func.__name__}, which must see each node alone")

    def _stack(self, tensor: Tensor) -> Tensor:
        return stack_of(tensor) if is_per_node(tensor) else tensor.expand(self._count, *tensor.shape)


def _compiled(kernel: Callable[..., Tensor | None], *stacks: Any) -> Tensor | None:
    with outside_vmap():
        return kernel(*stacks)


def _stack_in_memory_order(tensors: Sequence[Tensor]) -> Tensor:
    """torch fills a random mask in memory order, so a later dropout must find the layout of the plain network."""
    if tensors[0].is_contiguous():
        return torch.stack(list(tensors))
    order = sorted(range(tensors[0].dim()), key=tensors[0].stride, reverse=True)
    stacked = torch.stack([each.permute(order) for each in tensors])
    return stacked.permute(0, *(1 + order.index(dim) for dim in range(len(order))))


def _each(rule: Function, home: Any, names: str) -> dict[Any, Function]:
    return {getattr(home, name): rule for name in names.split()}


_RULES: dict[Any, Function] = {
    **_each(NodeRules.dropout, F, "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"),
    **_each(NodeRules.node_by_node, F, "gumbel_softmax embedding_bag"),
    **_each(NodeRules.node_by_node, torch, "rand randn randint randperm normal bernoulli multinomial poisson dropout"),
    **_each(NodeRules.node_by_node, torch, "rand_like randn_like randint_like"),
    **_each(NodeRules.node_by_node, Tensor, "bernoulli multinomial"),
    **_each(NodeRules.random_in_place, Tensor, "bernoulli_ uniform_ normal_ exponential_ random_"),
    **_each(NodeRules.read, Tensor, "__bool__ __int__ __float__ __index__ __contains__ item tolist equal allclose"),
    **_each(NodeRules.read, torch, "equal allclose is_nonzero"),
    **_each(NodeRules.convolution, F, "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"),
    **_each(NodeRules.extreme, torch, "max min"),
    **_each(NodeRules.extreme, Tensor, "max min"),
    **_each(NodeRules.refuse, Tensor, "register_hook retain_grad requires_grad_ backward __repr__ __format__"),
    # nn.TransformerEncoder evaluates padded batches as nested tensors, and then puts out zeros for the padding.
    **_each(NodeRules.refuse, torch, "_nested_tensor_from_mask_left_aligned"),
    **_each(NodeRules.cast_first, F, "nll_loss kl_div binary_cross_entropy_with_logits"),
    torch.einsum: NodeRules.cast_first,
    F.cross_entropy: NodeRules.cross_entropy,
    F.linear: NodeRules.linear,
    torch.addmm: NodeRules.addmm,
    F.gelu: NodeRules.gelu,
    F.layer_norm: NodeRules.layer_norm,
    F.embedding: NodeRules.embedding,
    F.scaled_dot_product_attention: NodeRules.attention,
    F.multi_head_attention_forward: NodeRules.attention_layer,
    Tensor.requires_grad.__get__: NodeRules.requires_grad,  # type: ignore[attr-defined]
}
#: The functions that turn a tensor into a Python value.
READS = frozenset(func for func, rule in _RULES.items() if rule is NodeRules.read)
