"""One forward pass over one text, recorded as the steps of its residual streams."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from manyheads.analysis.explaining.steps import BIAS, EMBED, ROUNDING, Attention, HeldNorm, Step, Write
from manyheads.models.hooks.attached import after_forward, open_contexts
from manyheads.models.hooks.attention import AttentionInputs
from manyheads.models.hooks.blocks import Block, find_blocks, hook_mlp, hook_stream
from manyheads.models.hooks.sites import add_attention_hook
from manyheads.models.layers import Layer
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import Norm, Streams, mlp_output_norm, output_norm, query_key_norms
from manyheads.models.weights.rotary import hook_rotation
from manyheads.models.weights.views import qkv_projections, spec_of, split_outputs


@dataclass
class Recording:
    blocks: list[Block]
    streams: Streams
    steps: dict[bool, list[Step]] = field(default_factory=dict)  # by whether the stream is the decoder's
    attention: dict[Layer, Attention] = field(default_factory=dict)
    end: Tensor = field(
        default_factory=torch.Tensor
    )  # the last stream after its last step, [position, d_model]

    def nodes(self) -> list[str]:
        """All that wrote to a stream, in the order in which they ran, and the biases."""
        names: list[str] = []
        for step in (step for steps in self.steps.values() for step in steps):
            if isinstance(step, Attention):
                names += map(str, step.layer.heads)
            elif isinstance(step, Write):
                names.append(step.node)
        has_rounding = any(attention.scoring.rounded for attention in self.attention.values())
        return [*dict.fromkeys([EMBED, *names]), BIAS, *[ROUNDING] * has_rounding]


def bytes_to_record(hooked: HookedModel, tokens: int) -> int:
    widths = (
        2 * (len(layer.head_ids) + layer.kv_heads) * layer.d_head + hooked.d_model for layer in hooked.layers
    )
    # Each head of a windowed layer has a mask of what it sees, and one of what it reads rounded.
    masks = sum(2 * len(layer.head_ids) for layer in hooked.layers if layer.plan.is_windowed)
    return tokens * sum(widths) * hooked.model.dtype.itemsize + masks * tokens**2


@contextmanager
def recording_steps(hooked: HookedModel) -> Iterator[Recording]:
    """Record the one pass, over one text, that is made within this. Each step is added as its module runs."""
    streams = Streams(hooked)
    recorded = Recording(find_blocks(hooked.layers), streams)
    is_changed = bool(open_contexts(hooked.model, changes_only=True))
    with ExitStack() as hooks:
        for block in recorded.blocks:
            steps = recorded.steps.setdefault(block.like.in_decoder, [])
            _follow_block(hooks, block, steps)
            for layer in block.layers:
                norm = streams.query_read_point(layer).norm if layer.pre_norm else Norm()
                recorded.attention[layer] = attention = Attention(layer, 0)
                _AttentionRecorder(attention, steps, is_changed).add_hooks(hooks, norm)
            hooks.enter_context(after_forward(block.module, partial(_note_end, recorded)))
        for in_decoder, norms in streams.norms.items():
            for norm in norms:
                hooks.enter_context(
                    after_forward(norm.module, partial(_note_norm, recorded, in_decoder, norm))
                )
        yield recorded


def _note_end(recorded: Recording, _: nn.Module, __: object, output: Any) -> None:
    recorded.end = _rows(output if isinstance(output, Tensor) else output[0])


def _note_norm(
    recorded: Recording,
    in_decoder: bool,
    norm: Norm,
    module: nn.Module,
    inputs: tuple[Tensor, ...],
    output: Tensor,
) -> None:
    # A norm before the first block counts as part of the embedding.
    if recorded.steps[in_decoder]:
        recorded.steps[in_decoder].append(HeldNorm.at(norm, inputs[0]))
        _note_end(recorded, module, inputs, output)


def _follow_block(hooks: ExitStack, block: Block, steps: list[Step]) -> None:
    entering = torch.Tensor()

    def note_stream(stream: Tensor) -> None:
        nonlocal entering
        entering = _rows(stream)
        if not steps:
            steps.append(Write(EMBED, entering))

    def note_mixer(stream: Tensor) -> None:
        steps.append(Write(f"mixer{block.index}", _rows(stream) - entering))

    def note_mlp(output: Tensor) -> None:
        norm = mlp_output_norm(block.like, block.module)
        added = norm.scaled(output) if norm.module is None else norm.module.forward(output)
        steps.append(Write(block.mlp_name, _rows(added)))

    hooks.enter_context(hook_stream(block.module, note_stream))
    if not block.layers:
        # A hybrid's convolution or linear attention has no heads to split it among.
        before_mlp = block.module.get_submodule(spec_of(block.like).mlp_norm or "")
        hooks.enter_context(hook_stream(before_mlp, note_mixer))
    if block.mlp is not None:
        hooks.enter_context(hook_mlp(block.mlp, note_mlp))


@dataclass
class _AttentionRecorder:
    attention: Attention
    steps: list[Step]
    is_changed: bool  # the user has a `patch` or a `mask` open
    projected: dict[nn.Module, Tensor] = field(default_factory=dict)

    def add_hooks(self, hooks: ExitStack, norm: Norm) -> None:
        attention, layer = self.attention, self.attention.layer
        if norm.module is not None:
            hooks.enter_context(hook_stream(norm.module, partial(self._note_norm, norm)))
        if layer.traits.qk_norms or layer.traits.output_gate:
            for projection in qkv_projections(layer):
                hooks.enter_context(after_forward(projection, self._note_projection))
        hooks.enter_context(hook_rotation(layer, partial(setattr, attention, "rotation")))
        hooks.enter_context(add_attention_hook([layer], self._note_inputs))
        hooks.enter_context(after_forward(layer.out, self._note_output))

    def _note_norm(self, norm: Norm, stream: Tensor) -> None:
        self.attention.before = HeldNorm.at(norm, stream)

    def _note_projection(self, projection: nn.Module, _: object, output: Tensor) -> None:
        self.projected[projection] = output[0]

    def _note_inputs(self, layer: Layer, inputs: AttentionInputs) -> None:
        attention = self.attention
        # Heads that share a KV head have equal copies of it, unless the user has patched one.
        groups = range(len(layer.head_ids)) if self.is_changed else layer.kv_of_head
        kept = [groups.index(group) for group in range(max(groups) + 1)]
        attention.group_of_head = list(groups)
        attention.query, attention.key, attention.value = (
            inputs.query[0],
            inputs.key[0, kept],
            inputs.value[0, kept],
        )
        attention.scoring = inputs.scoring
        if layer.plan.is_windowed:  # a mask for each head is large, and booleans take a quarter of the room
            attention.scoring = replace(inputs.scoring, mask=inputs.scoring.visible(inputs.query, inputs.key))
        if not self.projected:
            return
        outputs = [self.projected.pop(projection) for projection in qkv_projections(layer)]
        if layer.traits.output_gate:
            gate = outputs[0].unflatten(-1, (len(layer.head_ids), 2, -1))[:, :, 1]
            attention.gate = gate.float().sigmoid().transpose(0, 1)
        query, key, _ = split_outputs(layer, outputs)
        query_norm, key_norm = query_key_norms(layer)
        key_divisors = _qk_divisors(layer, key_norm, key)[list(layer.kv_of_head)]
        attention.qk_divisors = [_qk_divisors(layer, query_norm, query), key_divisors]

    def _note_output(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        attention, layer = self.attention, self.attention.layer
        attention.depth = len(self.steps)
        attention.after = HeldNorm.at(output_norm(layer), output)
        self.steps.append(attention)
        if self.is_changed and layer.head_ids:
            attention.z = inputs[0][0].unflatten(-1, (len(layer.head_ids), -1)).transpose(0, 1).float()
            attention.replaced = _replaced_heads(attention)


def _qk_divisors(layer: Layer, norm: Norm, projected: Tensor) -> Tensor:
    """From [position, heads, d_head] to [heads, position, 1]."""
    if layer.traits.norm_across_heads:
        return norm.divisor(projected.flatten(1)).expand(projected.shape[1], -1, -1)
    return norm.divisor(projected).transpose(0, 1)


def _replaced_heads(attention: Attention) -> list[int]:
    pattern = attention.pattern(torch.arange(attention.query.shape[1])).transpose(0, 1)
    own = attention.scoring.z(pattern[None], attention.value[None].float())[0]
    if attention.gate is not None:
        own = own * attention.gate
    tolerance = max(1e-4, 4 * torch.finfo(attention.value.dtype).eps)
    differs = (attention.z - own).norm(dim=-1) > tolerance * attention.value.float().norm(dim=-1).amax(
        -1, keepdim=True
    )
    return differs.any(-1).nonzero()[:, 0].tolist()


def _rows(stream: Tensor) -> Tensor:
    """[position, d_model], also from OPT's MLP, which has no axis for the batch."""
    return stream.flatten(0, -2)
