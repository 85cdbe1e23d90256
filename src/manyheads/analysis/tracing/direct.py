"""What each head and MLP adds to the metric along the residual stream alone (direct logit attribution)."""

from contextlib import ExitStack
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from manyheads.analysis.tracing.task import PromptBatch
from manyheads.models.hooks.residual import has_mlp, recording_mlps
from manyheads.models.hooks.sites import recording
from manyheads.models.layers import Layer
from manyheads.models.model import require_finite
from manyheads.models.weights.norms import Norm, Streams, mlp_output_norm, output_norm
from manyheads.models.weights.views import matrix_of


def attribute(task: PromptBatch) -> tuple[Float[Tensor, " prompts"], dict[Layer, Tensor]]:
    """The metric, and for each layer the effects of its `node_names`, as [prompts, nodes].

    There are none for a metric without a gradient.
    """
    hooked = task.hooked
    rows = len(task.owners)
    streams = Streams(hooked)
    stream_norms = list(streams.norms[hooked.has_decoder])
    layers = [layer for layer in hooked.layers if layer.in_decoder == hooked.has_decoder]
    divisors: dict[Norm, Tensor] = {}
    final_stream: list[Tensor] = []

    def keep_divisor(norm: Norm, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        divisors[norm] = norm.divisor(inputs[0]).view(rows, -1, 1)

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
        recording(layers, "z") as head_outputs,
        recording_mlps(layers) as mlp_outputs,
    ):
        for norm in (*stream_norms, *map(output_norm, layers), *map(mlp_output_norm, layers)):
            if norm.module is not None:
                hooks.enter_context(norm.module.register_forward_pre_hook(partial(keep_divisor, norm)))
        last_module = streams.end(hooked.has_decoder).norm.module or hooked.layers[-1].block
        hooks.enter_context(last_module.register_forward_hook(start_graph))
        values = task.run()
        if not values.requires_grad:
            return values, {}
        direction = (
            torch.autograd.grad(values.sum(), final_stream[0])[0].float().view(rows, -1, hooked.d_model)
        )

    effects = {}
    for layer in reversed(layers):
        direction = direction.to(layer.device)
        parts = [direction.new_zeros(rows, 0)]
        if has_mlp(layer):
            # In a post-norm stream the MLP writes one norm later than its attention.
            depth = streams.depth(layer) if layer.pre_norm else streams.depth(layer) + 1
            while len(stream_norms) > depth:
                direction = through(stream_norms.pop(), direction)
            written = through(mlp_output_norm(layer), direction) * mlp_outputs[layer].view_as(direction)
            parts.append(written.sum((1, 2))[:, None])
        while len(stream_norms) > streams.depth(layer):
            direction = through(stream_norms.pop(), direction)
        if layer.head_ids:
            at_z = through(output_norm(layer), direction) @ matrix_of(layer.out).float().T
            parts.insert(0, (at_z.view_as(head_outputs[layer]) * head_outputs[layer]).sum((1, 3)))
        effects[layer] = task.by_prompt(torch.cat(parts, 1))
        require_finite(effects[layer], "direct effects")
    return values.detach(), effects
