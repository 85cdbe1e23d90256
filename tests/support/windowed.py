"""Windowed models with any plan, and what they must compute: a stock model that rounds and masks, a head at a time.

The reference shares no code with the product. It follows docs/windows.md, in float64, and packs nothing.
"""

import math
from functools import partial
from random import Random

import torch
from transformers import AttentionInterface

from manyheads.edit.working_copy import working_copy
from manyheads.loading.checkpoint import LoadOptions
from manyheads.modeling.rounding import Rounding
from manyheads.models.discovery import find_layers
from manyheads.models.weights.rotary import rope_of
from manyheads.models.weights.views import read_weights, write_weights
from manyheads.models.windows import rounding_of, set_keeps
from manyheads.plan import WIDTHS, Keep

_STEPS = {1: 1.596, 2: 0.9957, 3: 0.586, 4: 0.3352, 5: 0.1881, 6: 0.1041, 8: 0.0308}
_ERRORS = {1: 0.3634, 2: 0.1188, 3: 0.03744, 4: 0.01154, 5: 0.003495, 6: 0.00104, 8: 0.000088}
_MIXED = [Keep(3, (2, 3)), Keep(), Keep(7), Keep(2, (5, 1)), Keep(3, (2, 3))]


def mixed(layer):
    return [_MIXED[(2 * layer.index + kv_head) % len(_MIXED)] for kv_head in range(layer.kv_heads)]


def random_keeps(rng: Random, layer):
    def one():
        window = rng.choice([None, 1, 2, 9, 30])
        return Keep(window, rng.choice([None, (rng.choice(WIDTHS), rng.choice(WIDTHS))]) if window else None)

    return [one() for _ in range(layer.kv_heads)]


def windowed(model, choose=mixed, kept=None):
    """`choose(layer)` gives what a layer's KV heads keep, and `kept` each layer's heads. The tables are random."""
    with working_copy(model, None, LoadOptions(), "window", inplace=False, needs_text=False) as working:
        for layer in working.hooked.layers:
            if kept:
                write_weights(layer, read_weights(layer).keeping(kept[layer.index]))
            set_keeps(layer, choose(layer), random_rounding(working.hooked, layer))
        return working.finish({})[0]


def random_rounding(hooked, layer):
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(layer.index))
    matrix = torch.eye(layer.d_head) + 0.1 * draw(layer.kv_heads, layer.d_head, layer.d_head)
    rope = rope_of(hooked, layer)
    frequencies = torch.zeros(0)
    if rope:
        frequencies = getattr(rope.module, "_".join([*rope.layer_type, "inv_freq"]))
    size = 1 + draw(layer.kv_heads).abs()
    return Rounding(0.3 * draw(layer.kv_heads, layer.d_head), matrix, matrix.inverse(), size, frequencies)


class Reference:
    """`stock` is the eager model that `model` was made from. It is changed."""

    def __init__(self, stock, model):
        self.stock = stock
        self.closest_call = 1.0  # how near any number came to being rounded the other way, in steps
        self._layers = {}
        for whole, layer in zip(find_layers(stock), find_layers(model), strict=True):
            self._layers[whole.attention] = whole, layer
            whole.attention.config = type(whole.attention.config).from_dict(whole.attention.config.to_dict())
            whole.attention.config._attn_implementation_internal = "reference"

    def logits(self, ids):
        """For one unpadded row."""
        AttentionInterface.register("reference", self._attend)
        return self.stock(ids[None], use_cache=False).logits[0]

    def clear_ids(self, length, vocabulary, seed=0):
        """Random tokens and their logits, such that float32's own noise cannot decide how anything is rounded."""
        for draw in range(1000 * seed, 1000 * seed + 200):
            self.closest_call = 1.0
            ids = torch.randint(4, vocabulary, (length,), generator=torch.Generator().manual_seed(draw))
            logits = self.logits(ids)
            if self.closest_call > 1e-4:
                return ids, logits
        raise AssertionError("every text has a number on the edge between two levels")

    def _attend(self, module, query, key, value, mask, scaling=None, softcap=None, s_aux=None, **_):
        whole, layer = self._layers[module]
        z = torch.zeros_like(query[0])
        position = torch.arange(query.shape[2])
        for head, kv_head in zip(layer.head_ids, layer.kv_of_head, strict=True):
            keep, source = layer.keeps[kv_head], whole.kv_of_head[head]
            q = query[0, head].double() * (scaling or layer.d_head**-0.5)
            k, v = key[0, source].double(), value[0, source].double()
            far = (position[:, None] - position >= (keep.window or math.inf)) & (position >= 4)
            scores, far_values = (q @ k.T).masked_fill(far, -math.inf), v
            if keep.bits:
                far_scores, far_values = self._far(rounding_of(layer), kv_head, keep.bits, q, k, v)
                scores = torch.where(far, far_scores, scores)
            if softcap:
                scores = torch.where(scores.isinf(), scores, softcap * torch.tanh(scores / softcap))
            weights = (scores + mask[0, 0]).exp()
            pattern = weights / (weights.sum(1, keepdim=True) + (0 if s_aux is None else s_aux[head].exp()))
            z[head] = (pattern * ~far) @ v + (pattern * far) @ far_values
        return z.transpose(0, 1)[None], None

    def _far(self, tables, kv_head, bits, q, k, v):
        mean, matrix = (
            tables.key_mean[kv_head].double().repeat(len(k), 1),
            tables.key_matrix[kv_head].double(),
        )
        pairs = len(tables.frequencies)
        angles = torch.arange(len(k))[:, None] * tables.frequencies.double()
        turned = torch.complex(mean[:, :pairs], mean[:, pairs : 2 * pairs]) * torch.exp(1j * angles)
        mean[:, : 2 * pairs] = torch.cat([turned.real, turned.imag], 1)
        forms, size = self._rounded((k - mean) @ matrix, bits[0])
        variance = _ERRORS[bits[0]] * (1 - _ERRORS[bits[0]]) * size.T**2
        lowered = (q @ matrix.inverse().T).square().sum(1, keepdim=True) * variance / 2
        mixing = _mixing(v.shape[1]) / tables.value_size[kv_head]
        return q @ (forms @ matrix.inverse() + mean).T - lowered, self._rounded(v @ mixing, bits[1])[
            0
        ] @ mixing.inverse()

    def _rounded(self, x, bits):
        levels = _STEPS[bits] * (torch.arange(2**bits).double() - (2**bits - 1) / 2)
        scaled = x / self._on_the_grid(x.square().mean(1, keepdim=True).sqrt())
        distances, nearest = (scaled[..., None] - levels).abs().topk(2, largest=False)
        # Float noise is a share of the number, so the margin is counted in those units too.
        self.closest_call = min(self.closest_call, 5 * distances.diff().min().item())
        chosen = levels[nearest[..., 0]]
        size = self._on_the_grid((x * x).sum(1, keepdim=True) / (chosen * x).sum(1, keepdim=True))
        return chosen * size, size

    def _on_the_grid(self, size):
        steps = 24 * size.log2()
        self.closest_call = min(self.closest_call, (0.5 - (steps - steps.round()).abs()).min().item())
        return 2 ** (steps.round().clamp(-128, 127) / 24)


def _mixing(size):
    power = math.gcd(size, 1024)
    signs = [[(-1) ** (row & column).bit_count() for column in range(power)] for row in range(power)]
    fourier = torch.fft.fft(torch.eye(size // power, dtype=torch.float64))
    return torch.kron(torch.tensor(signs).double(), fourier.real - fourier.imag) / size**0.5


def held_bytes(root):
    """The storage of every tensor that can be reached from a cache."""
    sizes, seen, waiting = {}, set(), [root]
    while waiting:
        item = waiting.pop()
        if isinstance(item, torch.Tensor):
            sizes[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif id(item) not in seen and not isinstance(item, type):
            seen.add(id(item))
            if isinstance(item, dict | list | tuple):
                waiting += item.values() if isinstance(item, dict) else item
            else:
                waiting += getattr(item, "__dict__", {}).values()
    return sum(sizes.values())
