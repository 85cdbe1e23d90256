"""Hooks on the parts of a model that a user can name: a head `L5H5`, an MLP `MLP3`, and the stream `L4`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId, parse_head, require_known
from manyheads.models.hooks.attached import SharedSetup, after_forward, before_forward
from manyheads.models.hooks.blocks import Block, find_blocks, hook_mlp, hook_stream, stream_argument
from manyheads.models.hooks.positions import Progress, Span, following
from manyheads.models.hooks.routing import Site, head_axis
from manyheads.models.hooks.sites import add_hook
from manyheads.models.layers import Layer
from manyheads.models.weights.rotary import Rotation, hook_rotation

HEAD_SITES = ("q_unrotated", "k_unrotated", "q", "k", "v", "scores", "pattern", "z", "output")
SQUARE_SITES = ("scores", "pattern")  # a row for each query, and a column for each key

# It is given a node's name, its site, and [batch, position, width], and returns the replacement or None.
NodeHook = Callable[[str, str, Tensor, Span], Tensor | None]

_BLOCK_NODE = re.compile(r"(?:(enc|dec|vision|text)\.)?(l|mlp)([0-9]{1,9})", re.IGNORECASE | re.ASCII)


def node_name(text: str) -> str:
    """The one spelling of a node's name."""
    if isinstance(text, str) and (match := _BLOCK_NODE.fullmatch(text.strip())):
        stack, kind, index = match.groups()
        return f"{stack.lower() + '.' if stack else ''}{kind.upper()}{int(index)}"
    try:
        return str(parse_head(text))
    except ManyheadsError as error:
        raise ManyheadsError(f"{error}; an MLP is MLP3, and the stream that enters a layer is L4") from None


class Nodes:
    """A model's heads, MLPs and streams, by their names."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        blocks = find_blocks(layers)
        self.layers = layers
        self.heads = {str(head): head for layer in layers for head in layer.heads}
        self.mlps = {block.mlp_name: block for block in blocks if block.mlp is not None}
        self.streams = {block.name: block for block in blocks}

    def named(self, names: Iterable[str]) -> list[str]:
        """These names in their one spelling. Each must be in the model."""
        names = [node_name(name) for name in names]
        for name in names:
            if not _BLOCK_NODE.fullmatch(name):
                require_known([parse_head(name)], list(self.heads.values()))
            elif not self.streams:
                raise self._outside_the_table(name)
            elif name not in self.mlps and name not in self.streams:
                known = list(self.mlps if "MLP" in name else self.streams)
                raise ManyheadsError(f"this model has no {name}; they run from {known[0]} to {known[-1]}")
        return names

    def sites(self, name: str) -> tuple[str, ...]:
        return HEAD_SITES if name in self.heads else ("output",) if name in self.mlps else ("residual",)

    @contextmanager
    def hooked(self, wanted: Mapping[str, Sequence[str]], hook: NodeHook) -> Iterator[None]:
        """Pass the tensors at each node's `wanted` sites through `hook`."""
        with ExitStack() as hooks:
            progress = hooks.enter_context(following(self.layers))
            for layer in self.layers:
                for site in HEAD_SITES:
                    if heads := [head for head in layer.heads if site in wanted.get(str(head), ())]:
                        if site.endswith("_unrotated") and layer.family is None:
                            raise self._outside_the_table(site)
                        hooks.enter_context(
                            _HeadHook(layer, heads, site, hook, progress[layer.in_decoder]).added()
                        )
            for name in wanted.keys() - self.heads.keys():
                block = self.mlps.get(name) or self.streams[name]
                [site] = self.sites(name)
                call = partial(hook, name, site)
                hooks.enter_context(_block_hook(block, site, call, progress[block.like.in_decoder]))
            yield

    def _outside_the_table(self, what: str) -> ManyheadsError:
        return ManyheadsError(
            f"{self.layers[0].model.config.model_type} is not in the family table, so {what} cannot be found in it; "
            "docs/families.md lists the families that are"
        )


@contextmanager
def _block_hook(
    block: Block, site: str, hook: Callable[[Tensor, Span], Tensor | None], progress: Progress
) -> Iterator[None]:
    shape = torch.Size()

    def on_stream(stream: Tensor) -> Tensor | None:
        nonlocal shape
        shape = stream.shape
        return visit(stream) if site == "residual" else None

    def visit(tensor: Tensor) -> Tensor | None:
        result = hook(tensor.view(shape), progress.span(shape[0], shape[1], shape[1]))
        return None if result is None else result.to(tensor).view_as(tensor)

    with ExitStack() as hooks:
        hooks.enter_context(hook_stream(block.module, on_stream))
        if site == "output" and block.mlp is not None:
            hooks.enter_context(hook_mlp(block.mlp, visit))
        yield


@contextmanager
def _keeping_changed_outputs(projection: nn.Module) -> Iterator[dict[int, Tensor]]:
    """The heads' outputs that hooks have replaced in this call, so that a later hook sees what an earlier one gave."""
    changed: dict[int, Tensor] = {}
    with before_forward(projection, lambda *_: changed.clear()):
        yield changed


_changed_outputs = SharedSetup(_keeping_changed_outputs)


@dataclass
class _HeadHook:
    """One site of some of a layer's heads."""

    layer: Layer
    heads: list[HeadId]
    site: str
    hook: NodeHook
    progress: Progress
    queries: int = 0
    rotation: Rotation | None = None  # of the sequence's latest positions, as far back as they were seen

    @contextmanager
    def added(self) -> Iterator[None]:
        layer = self.layer
        site = cast(Site, self.site.removesuffix("_unrotated"))
        with ExitStack() as hooks:
            hooks.enter_context(before_forward(layer.attention, self._count_queries))
            if site != self.site:
                hooks.enter_context(hook_rotation(layer, self._note_rotation))
            if self.site == "output":
                hooks.enter_context(_changed_outputs.on(layer.out))
                hooks.enter_context(after_forward(layer.out, partial(self._visit_outputs, layer.turns())))
            else:
                visit = partial(self._visit, site)
                hooks.enter_context(
                    add_hook([layer], site, visit, heads=self._indices, early=site != self.site)
                )
            yield

    @property
    def _indices(self) -> list[int]:
        return [self.layer.head_ids.index(head.head) for head in self.heads]

    def _count_queries(self, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.queries = stream_argument(arguments, keywords).shape[1]

    def _note_rotation(self, rotation: Rotation) -> None:
        earlier = self.rotation if self.site == "k_unrotated" else None
        self.rotation = rotation.after(earlier, self.progress.start)

    def _span(self, tensor: Tensor) -> Span:
        keys = tensor.shape[-1] if self.site in SQUARE_SITES else tensor.shape[1]
        is_keyed, is_cross = self.site in ("k_unrotated", "k", "v"), self.layer.stack == "cross"
        return self.progress.span(len(tensor), self.queries, keys, is_keyed=is_keyed, is_cross=is_cross)

    def _visit(self, site: Site, _: Layer, tensor: Tensor) -> Tensor | None:
        span = self._span(tensor)
        pairs = list(zip(self.heads, tensor.unbind(head_axis(site)), strict=True))
        call = self.hook if self.rotation is None else partial(self._unrotated, self.rotation)
        results = [call(str(head), self.site, own, span) for head, own in pairs]
        if all(result is None for result in results):
            return None
        parts = [own if new is None else new.to(own) for (_, own), new in zip(pairs, results, strict=True)]
        return torch.stack(parts, head_axis(site))

    def _unrotated(self, rotation: Rotation, name: str, site: str, own: Tensor, span: Span) -> Tensor | None:
        """RoPE is turned back for the hook, since before it the heads of a group share one tensor, and the cache has
        its keys only as they are after it."""
        first = max(span.start, rotation.start)
        rows = slice(first - span.start, span.end - span.start)
        rotation = rotation.since(first)
        result = self.hook(name, site, rotation.undo(own[:, rows]), replace(span, start=first))
        if result is None:
            return None
        return torch.cat([own[:, : rows.start], rotation.apply(result.to(own)), own[:, rows.stop :]], 1)

    def _visit_outputs(
        self, turns: Iterator[bool], projection: nn.Module, arguments: tuple[Tensor, ...], total: Tensor
    ) -> Tensor:
        if not next(turns):
            return total
        z = arguments[0].unflatten(-1, (len(self.layer.head_ids), -1))
        changed = _changed_outputs.get(projection)
        # The projection itself is asked, since it may be quantised or have an adapter.
        bias = projection.forward(torch.zeros_like(arguments[0][:1, :1]))
        for head, index in zip(self.heads, self._indices, strict=True):
            own = changed.get(index)
            if own is None:
                alone = torch.zeros_like(z)
                alone[:, :, index] = z[:, :, index]
                own = projection.forward(alone.flatten(-2)) - bias
            if (result := self.hook(str(head), "output", own, self._span(own))) is not None:
                changed[index] = result.to(own)
                total = total + (changed[index] - own)
        return total
