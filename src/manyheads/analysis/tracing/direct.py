"""What each head and MLP adds to the metric along the residual stream alone (direct logit attribution)."""

from contextlib import ExitStack
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.analysis.tracing.task import PromptBatch
from manyheads.models.hooks.blocks import hook_stream
from manyheads.models.hooks.residual import add_mlp_hook, has_mlp
from manyheads.models.hooks.sites import add_hook
from manyheads.models.kinds import LANGUAGE_MODELS
from manyheads.models.layers import Layer
from manyheads.models.model import require_finite
from manyheads.models.weights.norms import Norm, Streams, mlp_output_norm, output_norm
from manyheads.models.weights.views import matrix_of

EMBED = "embed"


def attribute(task: PromptBatch) -> tuple[Float[Tensor, " prompts"], dict[Layer | str, Tensor]]:
    """The metric, and as [prompts, nodes] the effects of each layer's `node_names`, and that of `EMBED`.

    There are none for a metric without a gradient.
    """
    hooked = task.hooked
    rows = len(task.owners)
    streams = Streams(hooked)
    stream_norms = list(streams.norms[hooked.has_decoder])
    layers = [layer for layer in hooked.layers if layer.in_decoder == hooked.has_decoder]
    # A language model's stream counts only where it is read, so a long prompt's earlier positions are not kept.
    first = min(task.read_positions) if hooked.kind in LANGUAGE_MODELS else 0
    divisors: dict[Norm, Tensor] = {}
    head_outputs: dict[Layer, Tensor] = {}
    mlp_outputs: dict[Layer, Tensor] = {}
    embeddings: list[Tensor] = []
    final_stream: list[Tensor] = []

    def cut(vectors: Tensor) -> Tensor:
        return vectors.reshape(rows, -1, vectors.shape[-1])[:, first:].clone()

    def keep_divisor(norm: Norm, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        divisors[norm] = norm.divisor(cut(inputs[0]))

    def start_graph(_: nn.Module, __: object, output: Tensor) -> Tensor:
        final_stream.append(output.detach().requires_grad_())
        return final_stream[0]

    def through(norm: Norm, direction: Tensor) -> Tensor:
        """A direction that reads a norm's output, as one that reads its input."""
        folded = norm.folded(direction)
        return folded / divisors[norm].to(folded.device) if norm in divisors else folded

    # The gradient through the task head alone serves every family: it is the unembedding, wherever that is linear.
    with (
        ExitStack() as hooks,
        torch.enable_grad(),
        add_hook(layers, "z", lambda layer, z: head_outputs.update({layer: cut(z.flatten(2))})),
        add_mlp_hook(layers, lambda layer, output: mlp_outputs.update({layer: cut(output)})),
    ):
        first_block = (*layers[0].blocks_before, layers[0].block)[0]
        hooks.enter_context(hook_stream(first_block, lambda stream: embeddings.append(cut(stream))))
        for norm in (*stream_norms, *map(output_norm, layers), *map(mlp_output_norm, layers)):
            if norm.module is not None:
                hooks.enter_context(norm.module.register_forward_pre_hook(partial(keep_divisor, norm)))
        last_module = streams.end(hooked.has_decoder).norm.module or hooked.layers[-1].block
        hooks.enter_context(last_module.register_forward_hook(start_graph))
        values = task.run()
        if not values.requires_grad:
            return values, {}
        direction = cut(torch.autograd.grad(values.sum(), final_stream[0])[0].float())

    effects: dict[Layer | str, Tensor] = {}
    for layer in reversed(layers):
        direction = direction.to(layer.device)
        parts = [direction.new_zeros(rows, 0)]
        if has_mlp(layer):
            # In a post-norm stream the MLP writes one norm later than its attention.
            depth = streams.depth(layer) if layer.pre_norm else streams.depth(layer) + 1
            while len(stream_norms) > depth:
                direction = through(stream_norms.pop(), direction)
            written = through(mlp_output_norm(layer), direction) * mlp_outputs[layer]
            parts.append(written.sum((1, 2))[:, None])
        while len(stream_norms) > streams.depth(layer):
            direction = through(stream_norms.pop(), direction)
        if layer.head_ids:
            at_z = through(output_norm(layer), direction) @ matrix_of(layer.out).float().T
            written = (at_z * head_outputs[layer]).unflatten(2, (len(layer.head_ids), -1))
            parts.insert(0, written.sum((1, 3)))
        effects[layer] = task.by_prompt(torch.cat(parts, 1))
        require_finite(effects[layer], "direct effects")
    effects[EMBED] = task.by_prompt((direction * embeddings[0].to(direction)).sum((1, 2))[:, None])
    return values.detach(), effects
