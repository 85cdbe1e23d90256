"""Find the layers of a family outside the table by watching one short forward pass."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from manyheads.errors import ManyheadsError
from manyheads.models.hooks.sites import Site, add_module_hook
from manyheads.models.layers import Layer, even_groups, family_of, in_features, listed_layers

# Different lengths tell an encoder's, a decoder's and cross-attention apart.
_SOURCE_TOKENS, _TARGET_TOKENS = 5, 3


@dataclass
class _Call:
    module: nn.Module
    seen: dict[Site, Tensor]
    out: nn.Module | None = None

    @property
    def stack(self) -> str:
        queries, keys = self.seen["pattern"].shape[-2:]
        return "enc" if queries == _SOURCE_TOKENS else "dec" if keys == _TARGET_TOKENS else "cross"


def find_layers(model: Any) -> list[Layer]:
    """A model's attention layers, in the order in which they run."""
    family = family_of(model)
    return (listed_layers(model, family) if family else []) or _discovered_layers(model)


def _discovered_layers(model: Any) -> list[Layer]:
    calls = _watch(model)
    paths = {module: path for path, module in model.named_modules()}
    totals = Counter(call.module for call in calls)
    turns: Counter[nn.Module] = Counter()
    depths: Counter[str] = Counter()
    layers = []
    for call in calls:
        stack = call.stack if model.config.is_encoder_decoder else ""
        # Hybrids skip attention in some blocks; a head keeps the number of its block where the model has one.
        numbered = None if stack or totals[call.module] > 1 else getattr(call.module, "layer_idx", None)
        index = max(depths[stack], numbered or 0)
        heads = call.seen["q"].shape[2]
        layers.append(
            Layer(
                stack,
                index,
                model=model,
                block=model,
                attention=call.module,
                out_path=paths[call.out] if call.out else None,
                head_ids=tuple(range(heads)),
                kv_of_head=even_groups(heads, _distinct_heads(call.seen["k"])),
                d_head=call.seen["v"].shape[-1],
                causal=not call.seen["visible"][0, 0, 1].item(),
                turn=(turns[call.module], totals[call.module]),
            )
        )
        turns[call.module] += 1
        depths[stack] = index + 1
    return layers


def _distinct_heads(keys: Tensor) -> int:
    """Heads that share a KV head are neighbours with equal keys."""
    return keys.unique_consecutive(dim=2).shape[2]


def _watch(model: Any) -> list[_Call]:
    name = model.config.model_type
    if model.main_input_name != "input_ids":
        raise ManyheadsError(
            f"{name} models read {model.main_input_name}, and are not in the family table; docs/families.md lists "
            "the vision and speech families that work"
        )
    calls: list[_Call] = []

    def note_site(module: nn.Module, site: Site, tensor: Tensor) -> None:
        if site == "q":
            calls.append(_Call(module, {}))
        calls[-1].seen[site] = tensor

    def note_projection(module: nn.Module, _: tuple[Tensor, ...]) -> None:
        if calls and calls[-1].out is None:
            seen = calls[-1].seen
            if in_features(module) == seen["v"].shape[2:].numel():
                calls[-1].out = module

    ids = torch.arange(3, 3 + _SOURCE_TOKENS, device=model.device)[None]
    inputs = {"input_ids": ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :_TARGET_TOKENS]
    refusal = (
        f"{name} is not in the family table and does not use transformers' attention interface, so its heads "
        "cannot be observed; docs/families.md lists the families that work"
    )
    if not model._can_set_attn_implementation():
        raise ManyheadsError(refusal)
    with ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng(devices=[]):
        for module in model.modules():
            if isinstance(module, nn.Linear | Conv1D):
                hooks.enter_context(module.register_forward_pre_hook(note_projection))
        hooks.enter_context(add_module_hook(model, note_site))
        model.base_model(**inputs)
    if not calls:
        raise ManyheadsError(refusal)
    return calls
