"""A pre-norm decoder, run one sublayer at a time and on chosen positions only.

Patching changes nothing before the first token in which two prompts differ. So the model runs once as usual, under
hooks that record it, and each later run takes the earlier keys and values from that record. The norms, projections
and MLPs are the model's own modules. `Decoder.reproduces` checks that they add up to the model's own output.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from manyheads.errors import ManyheadsError
from manyheads.modeling.rope import rotate
from manyheads.models.batch import Example
from manyheads.models.hooks.attention import AttentionInputs, Scoring
from manyheads.models.hooks.residual import add_mlp_hook, has_mlp
from manyheads.models.hooks.sites import add_attention_hook, add_hook, is_hooked
from manyheads.models.kinds import Kind
from manyheads.models.layers import Layer, text_config
from manyheads.models.model import HookedModel
from manyheads.models.weights.embeddings import final_logits, has_unembedding
from manyheads.models.weights.norms import Norm, Streams, mlp_output_norm, output_norm, query_key_norms
from manyheads.models.weights.rotary import Rotation, hook_rotation
from manyheads.models.weights.views import (
    HeadWeights,
    bias_of,
    matrix_of,
    qkv_projections,
    require_weights,
    row_of,
    spec_of,
    split_outputs,
)


@dataclass(frozen=True)
class Activations:
    """What one block read and gave, as [batch, position, ...]."""

    stream: Tensor  # before the block
    z: Tensor
    mlp_input: Tensor  # before the MLP's norm
    mlp_output: Tensor  # as it is added to the stream

    def at(self, positions: Int[Tensor, "batch chosen"]) -> "Activations":
        return Activations(*(take(tensor, positions) for tensor in vars(self).values()))


@dataclass(frozen=True)
class Context:
    """What one layer needs to attend from the chosen positions alone."""

    positions: Int[Tensor, "batch chosen"]
    key: Float[Tensor, "batch heads key d_head"]
    value: Float[Tensor, "batch heads key d_head"]
    scoring: Scoring
    rotation: Rotation | None

    def at(self, chosen: Int[Tensor, "batch chosen"]) -> "Context":
        """Keep some of its positions, given as indices among them."""
        assert self.scoring.mask is not None
        scoring = replace(self.scoring, mask=_queries_of(self.scoring.mask, chosen))
        rotation = self.rotation and _rotation_at(self.rotation, chosen)
        return Context(take(self.positions, chosen), self.key, self.value, scoring, rotation)

    def of_heads(self, heads: Sequence[int]) -> "Context":
        if len(heads) == self.key.shape[1]:
            return self
        chosen = list(heads)
        return replace(
            self, key=self.key[:, chosen], value=self.value[:, chosen], scoring=self.scoring.of_heads(heads)
        )


@dataclass(frozen=True)
class Record:
    """The chosen positions of one forward pass, block by block. A layer without heads has no context."""

    activations: list[Activations]
    contexts: list[Context | None]
    final_stream: Tensor

    def at(self, positions: Int[Tensor, "batch chosen"]) -> "Record":
        return Record(
            [block.at(positions) for block in self.activations],
            [context and context.at(positions) for context in self.contexts],
            take(self.final_stream, positions),
        )


@dataclass(frozen=True)
class Rerouted:
    """Another stream, which some of a block's inputs read in place of the block's own."""

    stream: Tensor
    inputs: Bool[Tensor, "3 heads"]  # each head's q, k and v


def take(tensor: Tensor, positions: Int[Tensor, "batch chosen"]) -> Tensor:
    """Each row at its own positions. A tensor of one row serves all."""
    rows = torch.arange(len(positions), device=tensor.device)[:, None]
    return tensor.expand(len(positions), *tensor.shape[1:])[rows, positions.to(tensor.device)]


class Block:
    """One block's steps. Streams are [..., batch, position, d_model], in the model's own precision."""

    def __init__(self, layer: Layer) -> None:
        spec, family = spec_of(layer), row_of(layer)
        assert spec.norm is not None and spec.mlp_norm is not None
        self.layer = layer
        self.attention_norm = layer.block.get_submodule(spec.norm)
        self.mlp_norm = layer.block.get_submodule(spec.mlp_norm)
        self.parallel = bool(family.parallel_if and getattr(text_config(layer.model), family.parallel_if))
        self._mlp = [layer.block.get_submodule(path) for path in spec.mlp]
        self._dtype = matrix_of(layer.out).dtype

    def heads(self, stream: Tensor, context: Context | None, rerouted: Rerouted | None = None) -> Tensor:
        """Every head's `z`, as [..., batch, position, heads, d_head]."""
        if context is None:
            return stream.new_zeros(*stream.shape[:-1], 0, self.layer.d_head)
        query, key, value = self._projected(stream)
        if rerouted is not None:
            pairs = zip(rerouted.inputs, self._projected(rerouted.stream), (query, key, value), strict=True)
            query, key, value = (torch.where(heads[:, None, None], new, own) for heads, new, own in pairs)
        return self._attend(query, key, value, context).transpose(-2, -3)

    def separate_heads(
        self, streams: Float[Tensor, "3 heads batch position d_model"], weights: HeadWeights, context: Context
    ) -> Float[Tensor, "heads batch position d_head"]:
        """The `z` of heads that each read their own streams, one for q, one for k and one for v."""
        shared = list(weights.kv_of_head)
        own = list(range(len(shared)))
        matrices = (weights.W_Q, own), (weights.W_K, shared), (weights.W_V, shared)
        biases = weights.b_Q, weights.b_K, weights.b_V
        parts = []
        for stream, (matrix, rows), bias in zip(streams, matrices, biases, strict=True):
            normed = self.attention_norm(stream.to(self._dtype)).float()
            part = normed.flatten(1, 2) @ (matrix if rows == own else matrix[rows])
            if bias is not None:
                part = part + bias[rows, None]
            parts.append(part.unflatten(1, stream.shape[1:3]).transpose(0, 1).to(self._dtype))
        query, key, value = parts
        return self._attend(query, key, value, context).transpose(0, 1).float()

    def head_changes(
        self,
        z: Float[Tensor, "heads batch position d_head"],
        heads: Sequence[int],
        weights: HeadWeights,
        before: Activations,
    ) -> Float[Tensor, "heads batch position d_model"]:
        """How much more these heads add to the stream than they did `before`, where the others stay as they were."""
        norm = output_norm(self.layer)
        old_z = before.z[:, :, list(heads)].movedim(2, 0).float()
        change = ((z - old_z).flatten(1, 2) @ weights.W_O).unflatten(1, z.shape[1:3])
        if norm.module is None:
            return norm.scaled(change)
        # Each head's output is divided by the size of the whole layer's, which has changed too.
        old = old_z @ weights.W_O[:, None]
        old_total = self.layer.out(before.z.flatten(-2)).float()
        if weights.b_O is not None:
            old = old + weights.b_O / len(self.layer.head_ids)
        variance = norm.centred(old_total + change.sum(0)).square().mean(-1, keepdim=True)
        return norm.passed((old + change) / (variance + norm.epsilon).sqrt() - old / norm.divisor(old_total))

    def attention_output(self, z: Tensor) -> Tensor:
        return _normed(output_norm(self.layer), self.layer.out(z.flatten(-2)))

    def mlp(self, stream: Tensor) -> Tensor:
        hidden = self.mlp_norm(stream.to(self._dtype))
        for module in self._mlp:
            hidden = module(hidden)
        return _normed(mlp_output_norm(self.layer), hidden)

    def sublayers(self, stream: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The stream after the attention, and the MLP's output. Each position needs only itself."""
        attended = stream + self.attention_output(z)
        return attended, self.mlp(stream if self.parallel else attended)

    def finish(self, stream: Tensor, z: Tensor) -> Tensor:
        """The stream after the block."""
        return torch.add(*self.sublayers(stream, z))

    def _projected(self, stream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each head's q, k and v, as [..., batch, heads, position, d_head], before QK-norm and RoPE."""
        normed = self.attention_norm(stream)
        outputs = [projection(normed) for projection in qkv_projections(self.layer)]
        query, key, value = (
            part.to(self._dtype).transpose(-2, -3) for part in split_outputs(self.layer, outputs)
        )
        shared = list(self.layer.kv_of_head)
        return query, key[..., shared, :, :], value[..., shared, :, :]

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """Tensors are [..., batch, heads, position, d_head], and hold the context's positions."""
        query_norm, key_norm = query_key_norms(self.layer)
        query, key = _normed(query_norm, query), _normed(key_norm, key)
        if context.rotation is not None:
            cos, sin = context.rotation.cos, context.rotation.sin
            query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        index = context.positions[:, None, :, None].expand_as(key)
        leading = query.shape[:-4]
        key = context.key.expand(*leading, -1, -1, -1, -1).scatter(-2, index, key.to(context.key))
        value = context.value.expand(*leading, -1, -1, -1, -1).scatter(-2, index, value)
        scoring = context.scoring
        if not scoring.fusable:
            return scoring.pattern(query, key).to(value.dtype) @ value
        # The fused kernel forms no pattern, which for a long prompt outweighs all else. It takes one batch axis.
        assert scoring.mask is not None
        mask = scoring.mask.expand(*leading, -1, -1, -1, -1).flatten(0, -4)
        rows, key, value = (part.to(value.dtype).flatten(0, -4) for part in (query, key, value))
        return replace(scoring, mask=mask).fused(rows, key, value, 0.0).reshape(query.shape)


class Decoder:
    """Making one refuses, with the reason, a model that cannot be taken apart like this."""

    def __init__(self, hooked: HookedModel, job: str) -> None:
        needs = (
            f"{job} needs a causal language model whose blocks each add attention and an MLP to one stream"
        )
        if hooked.kind != Kind.CAUSAL or not hooked.causal:
            raise ManyheadsError(f"{needs} (pre-norm), and {hooked.name} is a {hooked.kind}")
        require_weights(hooked, job)
        if not all(layer.pre_norm and spec_of(layer).norm for layer in hooked.layers):
            raise ManyheadsError(f"{needs} (pre-norm), and {hooked.name} has its norms elsewhere")
        if not all(map(has_mlp, hooked.layers)):
            raise ManyheadsError(f"{needs}, and {hooked.name} has a mixture of experts")
        if len(hooked.layers) < text_config(hooked.model).num_hidden_layers:
            raise ManyheadsError(f"{needs}, and some blocks of {hooked.name} have no attention")
        if not has_unembedding(hooked) or any(layer.device != hooked.device for layer in hooked.layers):
            raise ManyheadsError(f"{job} needs the whole of {hooked.name} on one device, with plain weights")
        if any(map(is_hooked, hooked.layers)):
            raise ManyheadsError(
                f"{job} runs each head by itself, and so cannot work inside mask, patch or capture"
            )
        self.hooked = hooked
        self.blocks = [Block(layer) for layer in hooked.layers]
        self._final_norm = Streams(hooked).end(False).norm
        traits = hooked.layers[0].traits
        if traits.output_gate or traits.norm_across_heads or not self.reproduces():
            raise ManyheadsError(f"{needs}, and those of {hooked.name} do more than that")

    def record(
        self, run: Callable[[], Tensor], positions: Int[Tensor, "batch chosen"], *, contexts: bool = True
    ) -> tuple[Record, Tensor]:
        """Record the one forward pass that `run` makes, and return its result too.

        Only the contexts' keys and values are kept for all positions, and without `contexts` nothing is.
        """
        layers = self.hooked.layers
        last = self._final_norm.module
        kept: dict[tuple[str, object], Tensor] = {}  # by what it is, and its layer or module
        rotations: dict[Layer, Rotation] = {}
        by_layer: dict[Layer, Context] = {}

        def keep_rows(name: str, place: object, rows: Tensor) -> None:
            # OPT flattens the batch and the positions for its MLP.
            kept[name, place] = take(
                rows.unflatten(0, (len(positions), -1)) if rows.ndim == 2 else rows, positions
            )

        def keep_input(norm: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            keep_rows("input", norm, arguments[0])

        def keep_context(layer: Layer, inputs: AttentionInputs) -> None:
            if inputs.scoring.rounded is not None:
                raise ManyheadsError(
                    f"--edges follows exact keys and values, and {layer.name} reads a part of these prompts "
                    "rounded; trace the model that this one was made from"
                )
            visible = _queries_of(inputs.scoring.visible(inputs.query, inputs.key), positions)
            # OPT scales its queries before it attends, and the queries here come straight from the projection.
            scaling = layer.declared(layer.traits.scaling) or layer.d_head**-0.5
            scoring = replace(inputs.scoring, scaling=scaling, mask=visible, causal=False)
            rotation = _rotation_at(rotations[layer], positions) if layer in rotations else None
            by_layer[layer] = Context(
                positions, inputs.key.contiguous(), inputs.value.contiguous(), scoring, rotation
            )

        norms = [norm for block in self.blocks for norm in (block.attention_norm, block.mlp_norm)]
        with ExitStack() as hooks:
            for norm in [*norms, last] if last else norms:
                hooks.enter_context(norm.register_forward_pre_hook(keep_input))
            hooks.enter_context(add_mlp_hook(layers, partial(keep_rows, "mlp")))
            hooks.enter_context(add_hook(layers, "z", partial(keep_rows, "z")))
            if contexts:
                hooks.enter_context(add_attention_hook(layers, keep_context))
                for layer in layers:
                    hooks.enter_context(hook_rotation(layer, partial(rotations.__setitem__, layer)))
            result = run()

        def activations_of(block: Block) -> Activations:
            layer, stream = block.layer, kept["input", block.attention_norm]
            z = kept["z", layer] if layer.head_ids else block.heads(stream, None)
            mlp_output = _normed(mlp_output_norm(layer), kept["mlp", layer])
            return Activations(stream, z, kept["input", block.mlp_norm], mlp_output)

        activations = [activations_of(block) for block in self.blocks]
        top = activations[-1]
        final_stream = kept["input", last] if last else self.blocks[-1].finish(top.stream, top.z)
        return Record(activations, [by_layer.get(layer) for layer in layers], final_stream), result

    def logits(self, stream: Tensor, columns: Sequence[int] | None = None) -> Tensor:
        """From the final stream to float32 logits, of all tokens or only of `columns`."""
        head = self.hooked.model.get_output_embeddings()
        normed = _normed(self._final_norm, stream.to(matrix_of(head).dtype))
        if columns is None:
            return final_logits(self.hooked, head(normed)).float()
        bias = bias_of(head)
        rows = matrix_of(head).T[list(columns)]
        raw = nn.functional.linear(normed, rows, None if bias is None else bias[list(columns)])
        return final_logits(self.hooked, raw).float()

    def reproduces(self) -> bool:
        """Whether the steps give the model's own logits, on a few tokens."""
        tokens = torch.linspace(3, self.hooked.vocabulary_size // 2, 6).long().tolist()
        [batch] = self.hooked.batches([Example(tokens)])
        positions = torch.arange(len(tokens), device=self.hooked.device)[None]
        record, expected = self.record(partial(self.hooked.outputs, batch), positions)
        stream = record.activations[0].stream
        for block, context in zip(self.blocks, record.contexts, strict=True):
            stream = block.finish(stream, block.heads(stream, context))
        tolerance = 1e-3 if torch.finfo(stream.dtype).bits >= 32 else 0.05
        return bool((self.logits(stream) - expected).norm() <= tolerance * expected.norm())


def _normed(norm: Norm, rows: Tensor) -> Tensor:
    """The norm's own module, or the constant scale of a norm that has none."""
    return norm.scaled(rows) if norm.module is None else norm.module(rows)


def _queries_of(mask: Tensor, chosen: Tensor) -> Tensor:
    """Of [batch, heads, query, key], each row's chosen queries."""
    return take(mask.transpose(1, 2), chosen).transpose(1, 2)


def _rotation_at(rotation: Rotation, chosen: Tensor) -> Rotation:
    return Rotation(take(rotation.cos, chosen), take(rotation.sin, chosen))
