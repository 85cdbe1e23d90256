"""Weight views: a layer's projections as per-head matrices, whatever the family's layout."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import torch
from accelerate.hooks import remove_hook_from_module
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from manyheads.compute.devices import is_quantised
from manyheads.compute.half_weights import HalfWeightLinear
from manyheads.errors import ManyheadsError
from manyheads.modeling.layer import resize, take_over
from manyheads.models.families import AttentionSpec, Family
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel, require_finite


@dataclass(frozen=True)
class HeadWeights:
    """A float32 copy of one layer's weights. A head computes `softmax(x W_Q (x W_K)ᵀ) x W_V W_O`."""

    head_ids: tuple[int, ...]
    kv_of_head: tuple[int, ...]
    bias_columns: tuple[int, ...]  # each head's column in a position bias that all layers share, as T5's is
    W_Q: Float[Tensor, "heads d_model d_head"]
    W_K: Float[Tensor, "kv_heads d_model d_head"]
    W_V: Float[Tensor, "kv_heads d_model d_head"]
    W_O: Float[Tensor, "heads d_head d_model"]
    b_Q: Float[Tensor, "heads d_head"] | None
    b_K: Float[Tensor, "kv_heads d_head"] | None
    b_V: Float[Tensor, "kv_heads d_head"] | None
    b_O: Float[Tensor, " d_model"] | None
    sinks: Float[Tensor, " heads"] | None = None
    # Where a family gates each head's output, `sigmoid(x W_gate + b_gate)` multiplies it before `W_O`.
    W_gate: Float[Tensor, "heads d_model d_head"] | None = None
    b_gate: Float[Tensor, "heads d_head"] | None = None

    def keeping(self, indices: Sequence[int]) -> "HeadWeights":
        """Only the heads at these indices, and the KV heads that they read."""
        heads = list(indices)
        kv_heads = list(dict.fromkeys(self.kv_of_head[index] for index in heads))

        def rows(tensor: Tensor | None, chosen: list[int]) -> Tensor | None:
            return None if tensor is None else tensor[chosen]

        return HeadWeights(
            tuple(self.head_ids[index] for index in heads),
            tuple(kv_heads.index(self.kv_of_head[index]) for index in heads),
            tuple(self.bias_columns[index] for index in heads),
            self.W_Q[heads],
            self.W_K[kv_heads],
            self.W_V[kv_heads],
            self.W_O[heads],
            rows(self.b_Q, heads),
            rows(self.b_K, kv_heads),
            rows(self.b_V, kv_heads),
            self.b_O,
            rows(self.sinks, heads),
            rows(self.W_gate, heads),
            rows(self.b_gate, heads),
        )


def require_weights(hooked: HookedModel, job: str) -> None:
    """Refuse, by name, a model whose weights `job` would misread."""
    config = hooked.model.config
    if is_quantised(hooked.model):
        raise ManyheadsError(
            f"{job} reads the weights, and those of {hooked.name} are quantised; use the original"
        )
    if hooked.layers[0].spec is None:
        raise ManyheadsError(
            f"{job} reads the weights, and {config.model_type} is not in the family table; docs/families.md "
            "lists the families that are"
        )
    for layer in hooked.layers:
        if undeclared := _undeclared_members(layer):
            raise ManyheadsError(
                f"{job} reads the weights, and the attention of {layer.name} holds {', '.join(undeclared)}, which "
                f"the family table does not declare for {config.model_type}; inspect and rank work on it"
            )
        for projection in (*qkv_projections(layer), layer.out):
            if not is_plain(projection):
                raise ManyheadsError(
                    f"{job} reads plain weights, and {layer.name} holds a quantised, offloaded or adapted "
                    f"{type(projection).__name__}; merge any adapter, and load the model whole and unquantised"
                )
            require_finite(matrix_of(projection), f"weights in {layer.name}")


def require_separable_heads(hooked: HookedModel, job: str) -> None:
    """Refuse a model in which taking one head away, or merging two, changes what the others compute."""
    if hooked.layers[0].traits.norm_across_heads:
        raise ManyheadsError(
            f"{job} changes which heads there are, and {hooked.name} normalises its queries and keys across all "
            "heads at once, so the other heads would change too; window makes its cache smaller"
        )


def _undeclared_members(layer: Layer) -> list[str]:
    """The attention module's own parameters and submodules that the family's row does not account for."""
    spec, traits = spec_of(layer), layer.traits
    paths = [*spec.qkv, spec.out.removeprefix(f"{spec.attention}."), *(traits.qk_norms or ())]
    paths += filter(
        None, (traits.sinks, traits.dropout, traits.output_dropout, row_of(layer).position_bias_table)
    )
    declared = {path.partition(".")[0] for path in paths} | ({"rounding"} if layer.reshaped else set())
    members = [*layer.attention.named_children(), *layer.attention.named_parameters(recurse=False)]
    return [name for name, _ in members if name not in declared]


def is_plain(projection: nn.Module) -> bool:
    if type(projection) is HalfWeightLinear:
        return True
    if type(projection) not in (nn.Linear, Conv1D):
        return False
    return type(projection.weight) is nn.Parameter and not projection.weight.is_meta


def spec_of(layer: Layer) -> AttentionSpec:
    assert layer.spec is not None, "call require_weights first"
    return layer.spec


def row_of(layer: Layer) -> Family:
    assert layer.family is not None, "call require_weights first"
    return layer.family


def qkv_projections(layer: Layer) -> list[nn.Module]:
    return [layer.attention.get_submodule(name) for name in spec_of(layer).qkv]


def matrix_of(projection: nn.Module) -> Float[Tensor, "inputs outputs"]:
    """A view of the projection's weight, which writes through to it. That of a `HalfWeightLinear` is a copy."""
    if isinstance(projection, HalfWeightLinear):
        return projection.weight.detach().T
    weight = projection.get_parameter("weight").detach()
    return weight if isinstance(projection, Conv1D) else weight.T


def bias_of(projection: nn.Module) -> Tensor | None:
    return None if projection.bias is None else projection.get_parameter("bias").detach()


def bias_columns(layer: Layer) -> tuple[int, ...]:
    return tuple(layer.declared("bias_columns") if layer.reshaped else range(len(layer.head_ids)))


def attention_parameters(layer: Layer) -> list[nn.Parameter]:
    """The weights and biases of Q, K, V and O, and any learned sinks."""
    projections = (*qkv_projections(layer), layer.out)
    parameters = [parameter for projection in projections for parameter in projection.parameters()]
    return [*parameters, layer.declared(layer.traits.sinks)] if layer.traits.sinks else parameters


def all_attention_parameters(hooked: HookedModel) -> list[nn.Parameter]:
    return [parameter for layer in hooked.layers for parameter in attention_parameters(layer)]


def read_weights(layer: Layer) -> HeadWeights:
    projections = qkv_projections(layer)
    matrices = split_outputs(layer, [matrix_of(projection) for projection in projections])
    W_Q, W_K, W_V = (matrix.movedim(1, 0) for matrix in matrices)
    biases = _qkv_biases(projections)
    b_Q, b_K, b_V = split_outputs(layer, biases) if biases else (None, None, None)
    W_O = matrix_of(layer.out).to(torch.float32, copy=True).unflatten(0, (len(layer.head_ids), layer.d_head))
    b_O = bias_of(layer.out)
    b_O = None if b_O is None else b_O.to(torch.float32, copy=True)
    weights = HeadWeights(
        layer.head_ids, layer.kv_of_head, bias_columns(layer), W_Q, W_K, W_V, W_O, b_Q, b_K, b_V, b_O
    )
    if layer.traits.sinks:
        weights = replace(weights, sinks=layer.declared(layer.traits.sinks).detach().float().clone())
    if layer.traits.output_gate:
        W_gate = _query_and_gate(layer, matrix_of(projections[0]))[1].movedim(1, 0).float().clone()
        b_gate = _query_and_gate(layer, biases[0])[1].float().clone() if biases else None
        weights = replace(weights, W_gate=W_gate, b_gate=b_gate)
    return weights


def reshape_layer(layer: Layer, weights: HeadWeights) -> None:
    """Give the layer the bundled file's attention, in the shape of these weights, which are still to be written."""
    spec = spec_of(layer)
    # Accelerate's hook, and the method that it leaves behind, would go on calling the stock forward pass.
    vars(remove_hook_from_module(layer.attention)).pop("forward", None)
    paths = spec.attention, spec.qkv, spec.out
    heads = weights.kv_of_head, weights.bias_columns
    attention = take_over(layer.block, *paths, *heads, asdict(layer.traits), layer.model.config)
    resize(layer.block, attention, spec.out)
    layer.head_ids, layer.kv_of_head = weights.head_ids, weights.kv_of_head


def write_weights(layer: Layer, weights: HeadWeights) -> None:
    """Give the layer these weights, and their shape if that is another."""
    if (weights.head_ids, weights.kv_of_head) != (layer.head_ids, layer.kv_of_head):
        reshape_layer(layer, weights)
    projections = qkv_projections(layer)
    W_Q, b_Q = weights.W_Q, weights.b_Q
    if weights.W_gate is not None:
        W_Q = torch.cat([W_Q, weights.W_gate], -1)
    if b_Q is not None and weights.b_gate is not None:
        b_Q = torch.cat([b_Q, weights.b_gate], -1)
    matrices = _join(layer, [part.movedim(0, 1) for part in (W_Q, weights.W_K, weights.W_V)])
    biases = [bias for bias in (b_Q, weights.b_K, weights.b_V) if bias is not None]
    for projection, matrix in zip(projections, matrices, strict=True):
        matrix_of(projection).copy_(matrix)
    if biases:
        for projection, bias in zip(projections, _join(layer, biases), strict=True):
            if projection.bias is not None:
                projection.get_parameter("bias").detach().copy_(bias)
    matrix_of(layer.out).copy_(weights.W_O.flatten(0, 1))
    if weights.b_O is not None:
        layer.out.get_parameter("bias").detach().copy_(weights.b_O)
    if weights.sinks is not None:
        layer.declared(layer.traits.sinks).detach().copy_(weights.sinks)


def _qkv_biases(projections: list[nn.Module]) -> list[Tensor]:
    """Whisper's keys alone have no bias. Without RoPE one would change no pattern, so zeros stand for it."""
    biases = [bias_of(projection) for projection in projections]
    if all(bias is None for bias in biases):
        return []
    return [
        torch.zeros_like(matrix_of(projection)[0]) if bias is None else bias
        for projection, bias in zip(projections, biases, strict=True)
    ]


def _query_and_gate(layer: Layer, stored: Tensor) -> tuple[Tensor, ...]:
    """A gated query projection holds each head's query and then its gate. Both end in [heads, d_head]."""
    return stored.unflatten(-1, (len(layer.head_ids), 2, layer.d_head)).unbind(-2)


def _interleaved(layer: Layer) -> bool:
    # The bundled attention stacks Q, K and V, because unequal counts cannot be interleaved.
    return spec_of(layer).interleaved and not layer.reshaped


def split_outputs(layer: Layer, stored: list[Tensor]) -> list[Tensor]:
    """From the stored tensors, whose last axis is the output, to Q, K and V ending in [heads, d_head]."""
    if layer.traits.output_gate:
        stored = [_query_and_gate(layer, stored[0])[0].flatten(-2), *stored[1:]]
    joined = torch.cat(stored, -1).float()
    if _interleaved(layer):
        joined = rearrange(joined, "... (heads part d) -> ... (part heads d)", part=3, d=layer.d_head)
    counts = [len(layer.head_ids), layer.kv_heads, layer.kv_heads]
    return list(joined.unflatten(-1, (sum(counts), layer.d_head)).split(counts, -2))


def _join(layer: Layer, parts: list[Tensor]) -> list[Tensor]:
    if _interleaved(layer):
        return [torch.cat(parts, -1).flatten(-2)]
    flat = [part.flatten(-2) for part in parts]
    return flat if len(spec_of(layer).qkv) == len(parts) else [torch.cat(flat, -1)]
