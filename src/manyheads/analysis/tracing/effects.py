"""Each head's and MLP's part in a task, prompt by prompt: directly, by patching, and along paths."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from manyheads.analysis.reduction import require_heads
from manyheads.analysis.tracing.direct import EMBED, attribute
from manyheads.analysis.tracing.patching import Place, patch_effects
from manyheads.analysis.tracing.receivers import Receivers
from manyheads.analysis.tracing.shown import place_label
from manyheads.analysis.tracing.task import Metric, PromptBatch, group_prompts, metric_name, node_names
from manyheads.data.prompts import TokenizedPrompt
from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId
from manyheads.models.hooks.residual import has_mlp
from manyheads.models.layers import text_config
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import require_weights
from manyheads.progress import track

BIAS = "bias"

_ENCODER_HEADS = "Encoder heads reach the logits only through cross-attention, so they have no direct effect."
_POST_NORM = (
    "Direct effects are approximate here: they pass every later norm with its divisor held fixed, and the "
    "task head by its gradient."
)
_BY_GRADIENT = (
    "Direct effects pass the metric by its gradient. Unless it is linear in the logits, the row `bias` also holds "
    "what that leaves out."
)
_OTHER_WRITERS = "The row `bias` also holds the direct effects of experts and of blocks without attention."
_NO_GRADIENT = "Only patching was measured: direct effects need a metric that torch can differentiate."
_UNLIKE_LENGTHS = (
    "The prompts differ in length, so one position holds different words in each. To report by meaning, give each "
    'row `marks`, such as {"IO": "Mary", "S2": ["John", 2]}.'
)


@dataclass(frozen=True)
class Patches:
    """Which patches to run, on the prompts that have a corrupted form."""

    nodes: bool = True  # of each head and MLP, into all that follows
    receivers: Receivers | None = None  # of each head and MLP, into these inputs alone
    by_position: bool = False
    denoise: bool = False  # put clean outputs into the corrupted run, and not the reverse

    @property
    def routes(self) -> dict[str, Receivers | None]:
        """The receivers for each kind of effect."""
        routes: dict[str, Receivers | None] = {"patch": None} if self.nodes else {}
        return routes | ({"path": self.receivers} if self.receivers else {})

    def places(self, prompts: Sequence[TokenizedPrompt]) -> dict[int | str, list[int | None]]:
        """The single positions to patch, by mark or else by their distance from the end, where -1 is the last."""
        if not self.by_position:
            return {}
        marks = defaultdict(list)
        for prompt in prompts:
            for name, position in prompt.marks.items():
                marks[name].append(position - len(prompt.example))
        if len(marks) > 1:  # every prompt has END
            names = sorted(marks, key=lambda name: fmean(marks[name]))
            return {name: [prompt.marks.get(name) for prompt in prompts] for name in names}
        lengths = [len(prompt.example) for prompt in prompts]
        return {
            -back: [length - back if back <= length else None for length in lengths]
            for back in range(max(lengths), 0, -1)
        }


@dataclass
class Effects:
    """Tensors run over the prompts, in their order, with NaN for one that has no corrupted form.

    The mappings go by the kind of effect, which is direct, patch or path, and then by the name of a node. Whatever was
    not measured is absent.
    """

    metric: str
    heads: list[HeadId]
    mlps: list[str]
    values: Tensor
    right: Tensor  # whether the model does the task
    corrupt_values: Tensor | None = None
    by_prompt: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    positions: dict[int | str, str] = field(default_factory=dict)  # each with the tokens that stand there
    # Means over the prompts that have the position.
    by_position: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    notes: list[str] = field(default_factory=list)

    @property
    def direct(self) -> dict[HeadId, float]:
        return self._head_means(self.by_prompt["direct"])

    @property
    def patched(self) -> dict[HeadId, float]:
        return self._head_means(self.by_prompt["patch"])

    def _head_means(self, by_prompt: dict[str, Tensor]) -> dict[HeadId, float]:
        return {head: by_prompt[str(head)].nanmean().item() for head in self.heads if str(head) in by_prompt}


def trace_effects(
    hooked: HookedModel,
    prompts: Sequence[TokenizedPrompt],
    metric: Metric | None = None,
    patches: Patches | None = None,
) -> Effects:
    patches = patches or Patches()
    require_heads(hooked)
    if patches.by_position and hooked.has_decoder:
        raise ManyheadsError(
            "an encoder-decoder has two sequences, so its effects have no one position; leave out --by-position"
        )
    mlps = [name for layer in hooked.layers for name in node_names(layer)[len(layer.head_ids) :]]
    values = torch.zeros(len(prompts), dtype=torch.float64)
    effects = Effects(metric_name(prompts, metric), hooked.heads, mlps, values, values > 0)
    _add_direct_effects(effects, hooked, prompts, metric)
    if any(prompt.corrupt for prompt in prompts):
        _add_patch_effects(effects, hooked, prompts, metric, patches)
    elif not effects.by_prompt["direct"]:
        raise ManyheadsError(
            "direct effects need a metric that torch can differentiate; compute it from the logits in torch, "
            "or add a `corrupt` field for patch effects"
        )
    return effects


def _add_direct_effects(
    effects: Effects, hooked: HookedModel, prompts: Sequence[TokenizedPrompt], metric: Metric | None
) -> None:
    readable = True
    try:
        require_weights(hooked, "a direct effect")
    except ManyheadsError as error:
        if not any(prompt.corrupt for prompt in prompts):
            raise ManyheadsError(f"{error}. Patch effects need no weights: add a `corrupt` field") from None
        effects.notes.append(f"Only patching was measured: {error}.")
        readable = False

    direct = effects.by_prompt["direct"]
    for group in track(group_prompts(hooked, prompts), "Direct effects"):
        task = PromptBatch(hooked, [prompts[index] for index in group], metric)
        values, by_layer = attribute(task) if readable else (task.run(), {})
        effects.values[group] = values.cpu().double()
        alone = torch.tensor([metric is None and not prompt.wrongs for prompt in task.prompts])
        effects.right[group] = torch.where(alone, task.answered() if alone.any() else alone, values.cpu() > 0)
        for layer, by_node in by_layer.items():
            names = [EMBED] if isinstance(layer, str) else node_names(layer)
            for name, column in zip(names, by_node.cpu().double().T, strict=True):
                direct.setdefault(name, torch.zeros_like(effects.values))[group] = column

    if direct:
        # Biases are the same on every prompt and belong to no node, so they are whatever the nodes leave.
        direct[BIAS] = effects.values - torch.stack(list(direct.values())).sum(0)
        effects.notes += _limits_of_direct_effects(hooked, effects.metric)
    elif readable:
        effects.notes.append(_NO_GRADIENT)


def _limits_of_direct_effects(hooked: HookedModel, metric: str) -> list[str]:
    last = hooked.layers[-1]
    blocks = getattr(text_config(hooked.model), "num_hidden_layers", 0)
    applies = {
        _ENCODER_HEADS: hooked.has_decoder,
        _POST_NORM: not last.pre_norm,
        _BY_GRADIENT: metric != "logit difference",
        _OTHER_WRITERS: not has_mlp(last) or len(hooked.layers) < blocks,
    }
    return [note for note in applies if applies[note]]


def _add_patch_effects(
    effects: Effects,
    hooked: HookedModel,
    prompts: Sequence[TokenizedPrompt],
    metric: Metric | None,
    patches: Patches,
) -> None:
    indices = [index for index, prompt in enumerate(prompts) if prompt.corrupt]
    paired = [prompts[index] for index in indices]

    def among_all(values: Tensor) -> Tensor:
        spread = torch.full_like(effects.values, torch.nan)
        spread[indices] = values.double()
        return spread

    if not patches.routes:
        values = torch.zeros(len(paired))
        for group in group_prompts(hooked, paired):
            values[group] = (
                PromptBatch(hooked, [paired[index] for index in group], metric).corrupted().run().cpu()
            )
        effects.corrupt_values = among_all(values)
        return

    places = patches.places(paired)
    effects.positions = {name: place_label(hooked, paired, place) for name, place in places.items()}
    if -1 in places and len({len(prompt.example) for prompt in paired}) > 1:
        effects.notes.append(_UNLIKE_LENGTHS)
    singles: list[Place] = list(places.values())
    if patches.denoise:
        singles = [_in_corrupted(paired, place) for place in places.values()]
        paired = [prompt.swapped() for prompt in paired]

    patched = patch_effects(hooked, paired, metric, [None, *singles], list(patches.routes.values()))
    effects.corrupt_values = among_all(patched.clean_values if patches.denoise else patched.corrupt_values)
    names = [name for layer in hooked.layers for name in node_names(layer)]
    counts = torch.tensor([sum(position is not None for position in place) for place in places.values()])
    # When the corrupted run is patched, the effect is what the metric gains. Either way a node that helps is positive.
    by_route = 0 - patched.losses if patches.denoise else patched.losses
    for kind, by_node in zip(patches.routes, by_route, strict=True):
        for name, by_place in zip(names, by_node, strict=True):
            effects.by_prompt[kind][name] = among_all(by_place[:, 0])
            if places:
                effects.by_position[kind][name] = by_place[:, 1:].sum(0) / counts


def _in_corrupted(prompts: Sequence[TokenizedPrompt], place: Sequence[int | None]) -> Place:
    pairs = zip(prompts, place, strict=True)
    return [None if position is None else prompt.counterparts([position])[0] for prompt, position in pairs]
