"""A bundled checkpoint as a model of vLLM: the stock model on vLLM's Transformers backend, with our attention.

vLLM imports this file only when it is given such a checkpoint.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from manyheads.errors import ManyheadsError
from manyheads.modeling.attention import Softmax
from manyheads.modeling.modeling_manyheads import reshape_model
from manyheads.modeling.pages import FOREVER, Address, PagedLayer, Stripe, stripes_of
from manyheads.modeling.rope import rotate
from manyheads.models.families import family_name
from manyheads.plan import LayerPlan, Plan
from manyheads.runtimes.vllm.grouping import group_stripes
from manyheads.runtimes.vllm.plugin import SERVED, require_version
from manyheads.runtimes.vllm.refusals import has_stock_forward, require_servable

require_version()  # before any import that another version may lack

from vllm.model_executor.models.transformers import TransformersForCausalLM  # noqa: E402
from vllm.model_executor.models.transformers.moe import MoEMixin  # noqa: E402
from vllm.v1.kv_cache_interface import KVCacheGroup  # noqa: E402

from manyheads.runtimes.vllm.attention import GroupPages, PagedAttention  # noqa: E402

_IMAGE_MODULES = {"vision_tower", "multi_modal_projector"}  # Gemma 3's, which is served for text
_USUAL_CONTEXT = 8192  # for which the pages are sized, since few requests are as long as a model allows


@dataclass(frozen=True)
class _Layer:
    path: str  # of its attention module, from the base model
    plan: LayerPlan
    softmax: Softmax
    sinks_name: str | None  # in the attention module

    @property
    def reach(self) -> int:
        return self.plan.sliding_window or FOREVER

    def share(self, rank: int, ranks: int) -> tuple[tuple[int, ...], list[int]]:
        """For one tensor-parallel process: the KV head that each of its heads reads, and the KV heads that it has."""
        count = len(self.plan.heads) // ranks
        reads = self.plan.kv_of_head[rank * count : (rank + 1) * count]
        kv_heads = sorted(set(reads))
        return tuple(map(kv_heads.index, reads)), kv_heads


class _NoHeads(nn.Module):
    """An attention module that has lost all its heads adds only its bias."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.out_name = attention.out_name
        bias = getattr(attention, self.out_name).bias
        setattr(self, self.out_name, nn.ParameterDict({} if bias is None else {"bias": bias}))

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        return torch.zeros_like(hidden_states) + getattr(self, self.out_name).get("bias", 0), None


class _OwnProjections(nn.Module):
    """An attention module whose stock forward pass cannot cut the checkpoint's projections into heads."""

    attn: PagedAttention

    def __init__(self, attention: Any, plan: LayerPlan) -> None:
        super().__init__()
        for name, child in attention.named_children():
            self.add_module(name, child)
        self.qkv_names, self.out_name = attention.qkv_names, attention.out_name
        self.d_head = plan.d_head
        self.counts = [len(plan.heads), plan.kv_heads, plan.kv_heads]

    def forward(
        self, hidden_states: Tensor, position_embeddings: Any = None, **_: Any
    ) -> tuple[Tensor, None]:
        projected = torch.cat([getattr(self, name)(hidden_states) for name in self.qkv_names], -1)
        query, key, value = projected.unflatten(-1, (-1, self.d_head)).transpose(1, 2).split(self.counts, 1)
        if position_embeddings is not None:
            query, key = rotate(query, *position_embeddings), rotate(key, *position_embeddings)
        z = self.attn(*(heads[0].transpose(0, 1).flatten(1) for heads in (query, key, value)))
        return getattr(self, self.out_name)(z[None]), None


class ManyheadsForCausalLM(TransformersForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        require_servable(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    def _patch_config(self) -> None:
        self.config: Any = _stock_config(self.config)
        self.text_config = self.config.get_text_config()
        super()._patch_config()

    def _create_model(self) -> Any:
        """The stock modules, which vLLM can fuse, quantise and split, in the sizes of the record."""
        model = super()._create_model()
        reshape_model(model)
        for name in _IMAGE_MODULES & dict(model.named_children()).keys():
            delattr(model, name)
        record, is_stock = self.config.manyheads, has_stock_forward(self.config)
        self.edited: list[_Layer] = []
        for plan in Plan.from_record(record).layers:
            path = record["layers"][plan.name]["attention"]
            attention = model.get_submodule(path)
            if not plan.heads:
                model.set_submodule(path, _NoHeads(attention))
                self.ignore_unexpected_prefixes.append(f"model.{path}.")
                continue
            plan = replace(plan, sliding_window=attention._trait("window"))
            self.edited.append(_Layer(path, plan, attention._softmax(), attention.traits["sinks"]))
            if is_stock:
                attention.__class__ = attention.stock_class
            else:
                model.set_submodule(path, _OwnProjections(attention, plan))
        return model

    def _create_attention_instances(self, prefix: str = "") -> None:
        rank, ranks = self.tp_group.rank_in_group, self.tp_group.world_size
        stripes = [
            [stripe for layer in self.edited for stripe in self._stripes(layer, other, ranks)]
            for other in range(ranks)
        ]
        grouping = group_stripes(stripes, min(self.model_config.max_model_len, _USUAL_CONTEXT))
        groups = [
            GroupPages(index, grouping.size, lifetime, self.vllm_config).layer_name
            for index, lifetime in enumerate(grouping.lifetimes)
        ]
        addresses = iter(grouping.addresses[rank])
        for layer in self.edited:
            attention = self.model.get_submodule(layer.path)
            own = [next(addresses) for _ in self._stripes(layer, rank, ranks)]
            paged = partial(_paged, layer, attention, own, rank, ranks)
            name = f"model.{layer.path}.attn"
            attention.attn = PagedAttention(name, layer.plan.d_head, groups, paged, self.vllm_config)

    def _stripes(self, layer: _Layer, rank: int, ranks: int) -> list[Stripe]:
        keeps = [layer.plan.keeps[kv_head] for kv_head in layer.share(rank, ranks)[1]]
        return stripes_of(keeps, layer.plan.d_head, self.model_config.dtype, layer.reach)

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: Any, layer_configs: dict[str, Any]) -> list[Any]:
        return [KVCacheGroup.from_layers({name: config}) for name, config in layer_configs.items()]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded = super().load_weights(
            item for item in weights if _IMAGE_MODULES.isdisjoint(item[0].split("."))
        )
        # vLLM looks only for missing parameters, and the rounding's tables are buffers.
        for name, _ in self.named_buffers():
            if ".rounding." in name and name not in loaded:
                raise ManyheadsError(f"the checkpoint's weights lack {name}, which its bits need")
        return loaded


class ManyheadsMoEForCausalLM(MoEMixin, ManyheadsForCausalLM):
    """The experts run in vLLM's fused layers."""


def _paged(layer: _Layer, attention: Any, addresses: Sequence[Address], rank: int, ranks: int) -> PagedLayer:
    kv_of_head, kv_heads = layer.share(rank, ranks)
    return PagedLayer(
        d_head=layer.plan.d_head,
        kv_of_head=kv_of_head,
        keeps=tuple(layer.plan.keeps[kv_head] for kv_head in kv_heads),
        reach=layer.reach,
        addresses=tuple(addresses),
        softmax=replace(
            layer.softmax, sinks=getattr(attention, layer.sinks_name) if layer.sinks_name else None, dropout=0
        ),
        rounding=attention.rounding.read().of(kv_heads) if hasattr(attention, "rounding") else None,
    )


def _stock_config(bundled: Any) -> Any:
    """From the bundled one, vLLM would build the bundled modules, which keep a cache of their own."""
    family = family_name(bundled.model_type)
    config = copy.deepcopy(bundled)
    config.__class__ = transformers.CONFIG_MAPPING[family]
    config.architectures = [SERVED[family]]  # from which vLLM learns how the logits are scaled
    for name in ("auto_map", "model_type"):
        vars(config).pop(name, None)
    return config
