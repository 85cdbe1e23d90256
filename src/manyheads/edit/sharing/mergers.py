"""Merge a decoder's KV heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from manyheads.edit.fit.fitter import Fitter
from manyheads.edit.fit.layerwise import Reshape
from manyheads.edit.fit.statistics import key_value_moments
from manyheads.edit.shapes import groups_of
from manyheads.edit.sharing.grouping import Group
from manyheads.edit.sharing.merging import Average, Merge, Subspace, plain_mean
from manyheads.models.hooks.keys_values import has_key_norm, rotary_width
from manyheads.models.layers import Layer
from manyheads.models.weights.views import HeadWeights, bias_of, read_weights
from manyheads.plan import Plan


@dataclass(frozen=True)
class Merger:
    """What one layer's statistics say about merging its KV heads."""

    keys: Subspace | Average
    values: Subspace | Average
    rotary: int

    def cost(self, group: Group) -> float:
        return self.keys.cost(group) + self.values.cost(group)

    def merged(self, weights: HeadWeights, groups: Sequence[Group]) -> HeadWeights:
        def sized(merge: Merge, matrices: Tensor, rotary: int) -> Merge:
            """At the size of the originals, which gradient steps of one rate for each tensor rely on."""
            matrices = matrices.cpu().double()
            power = (matrices @ merge.encode.mT).sum(0).square().sum(0)
            if rotary:  # the two halves of a rotating pair take one scale
                power[:rotary] = power[:rotary].view(2, -1).mean(0).repeat(2)
            scale = (matrices.square().sum(1).mean() / power).sqrt().nan_to_num(1, 1)
            return Merge(merge.encode * scale[:, None], merge.decode / scale)

        merges = []
        for group in groups:
            keys = values = plain_mean(1, weights.W_K.shape[-1])
            if len(group) > 1:
                keys = self.keys.merge(group)
                values = self.values.merge(group)
                if isinstance(self.values, Subspace):
                    values = sized(values, weights.W_V[list(group)], 0)
                if isinstance(self.keys, Subspace):
                    keys = sized(keys, weights.W_K[list(group)], self.rotary)
            merges.append((keys, values))
        return _apply(weights, groups, merges, self.values.mean)


def measure_mergers(fitter: Fitter, layers: Sequence[Layer]) -> dict[str, Merger]:
    with fitter.fast():
        measure = partial(
            key_value_moments,
            fitter.task,
            layers,
            fitter.statistics_batches(),
            fitter.seed,
            fitter.settings.most_confidence,
        )
        stored = fitter.journal.remember("moments", measure)
    mergers = {}
    for layer in layers:
        keys, key_metric, values, value_metric = (
            stored.pop(f"{layer.name}.{name}")
            for name in ("keys", "keys.gradients", "values", "values.gradients")
        )
        # A head whose softmax is saturated has almost no gradient at its keys, and yet is lost if they are. So
        # losing a head's keys is priced at no less than losing its values.
        key_worth, value_worth = _worth(keys, key_metric), _worth(values, value_metric)
        key_metric = key_metric * (1 + value_worth / key_worth.clamp(min=1e-30))[:, None, None]
        rotary = rotary_width(fitter.task.hooked, layer)
        # The mean value moves into the bias only if a head's weights sum to 1, which a learned sink prevents.
        centred = bias_of(layer.out) is not None and not layer.traits.sinks
        mergers[layer.plan.name] = Merger(
            Average(keys, key_metric) if has_key_norm(layer) else Subspace(keys, key_metric, rotary=rotary),
            Average(values, value_metric)
            if layer.traits.output_gate
            else Subspace(values, value_metric, centred=centred),
            rotary,
        )
    return mergers


def merged_to(plan: Plan, mergers: dict[str, Merger]) -> Reshape:
    """A layer without a merger gets the plain mean. Each merger is used up, which frees its statistics."""

    def reshape(layer: Layer) -> HeadWeights | None:
        planned = plan.layer(layer.plan.name)
        if planned.kv_heads == layer.kv_heads:
            return None
        present = [layer.kv_of_head[layer.head_ids.index(head)] for head in planned.heads]
        groups = [
            tuple(dict.fromkeys(present[index] for index in heads)) for heads in groups_of(planned.kv_of_head)
        ]
        merge = mergers.pop(planned.name).merged if planned.name in mergers else _averaged
        return merge(read_weights(layer), groups)

    return reshape


def _averaged(weights: HeadWeights, groups: Sequence[Group]) -> HeadWeights:
    merges = [(plain_mean(len(group), weights.W_K.shape[-1]),) * 2 for group in groups]
    return _apply(weights, groups, merges, torch.zeros_like(weights.W_V[:, 0]))


def _worth(moments: Tensor, metric: Tensor) -> Tensor:
    """For each KV head, the cost of replacing it by its mean."""
    kv_heads, d_head, _ = metric.shape
    covariance = (moments[:-1, :-1] - moments[-1, :-1, None] * moments[-1, :-1]).reshape(
        kv_heads, d_head, kv_heads, d_head
    )
    return torch.einsum("aiaj,aij->a", covariance, metric).clamp(min=0)


def _apply(
    weights: HeadWeights, groups: Sequence[Group], merges: Sequence[tuple[Merge, Merge]], mean_values: Tensor
) -> HeadWeights:
    """The weights with one KV head a group, and each group's query heads next to each other."""
    members = [member for group in groups for member in group]
    group_of = torch.tensor(
        [number for number, group in enumerate(groups) for _ in group], device=weights.W_Q.device
    )
    indices = [index for member in members for index, read in enumerate(weights.kv_of_head) if read == member]
    ordered = weights.keeping(indices)
    reads = list(ordered.kv_of_head)
    (key_encode, key_decode), (value_encode, value_decode) = (
        [torch.cat([getattr(merge, name) for merge in side]).to(weights.W_Q) for name in ("encode", "decode")]
        for side in zip(*merges, strict=True)
    )

    def shared(rows: Tensor, encode: Tensor) -> Tensor:
        return rows.new_zeros(len(groups), *rows.shape[1:]).index_add_(0, group_of, rows @ encode.mT)

    def shared_bias(bias: Tensor | None, encode: Tensor) -> Tensor | None:
        return None if bias is None else shared(bias[:, None], encode)[:, 0]

    b_O = ordered.b_O
    if b_O is not None:
        # A head's weights sum to 1, so the part of its mean value that the shared one misses is a constant.
        means = mean_values[members].to(b_O)[:, None]
        missed = means - shared(means, value_encode)[group_of] @ value_decode.mT
        b_O = b_O + (missed[reads] @ ordered.W_O).sum((0, 1))
    return replace(
        ordered,
        kv_of_head=tuple(group_of[reads].tolist()),
        W_Q=ordered.W_Q @ key_decode[reads],
        W_K=shared(ordered.W_K, key_encode),
        W_V=shared(ordered.W_V, value_encode),
        W_O=value_decode[reads].mT @ ordered.W_O,
        b_Q=None if ordered.b_Q is None else (ordered.b_Q[:, None] @ key_decode[reads])[:, 0],
        b_K=shared_bias(ordered.b_K, key_encode),
        b_V=shared_bias(ordered.b_V, value_encode),
        b_O=b_O,
    )
