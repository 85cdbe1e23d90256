"""Read every head's circuits from the weights, and put them together."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from manyheads.analysis.circuits.composition import LayerFactors, composition
from manyheads.analysis.circuits.induction import induction_circuits
from manyheads.analysis.circuits.likeness import PatternProducts, likeness
from manyheads.analysis.circuits.maps import layer_maps
from manyheads.analysis.circuits.vocabulary import Vocabulary
from manyheads.analysis.circuits.wiring import PORTS, HeadCircuit, Likeness, Partner, Wiring
from manyheads.analysis.inspection import Findings
from manyheads.analysis.outputs import head_outputs
from manyheads.analysis.reduction import observe, require_heads
from manyheads.analysis.roles.repeats import repeat_probes, repeat_roles
from manyheads.compute.memory import require_memory
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.heads import HeadId
from manyheads.models.batch import Example
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel
from manyheads.models.weights.embeddings import has_unembedding
from manyheads.models.weights.norms import Streams, output_norm, query_key_norms
from manyheads.models.weights.rotary import has_rope
from manyheads.models.weights.views import require_weights
from manyheads.progress import track

_STRONGEST = 5


@dataclass(frozen=True)
class CircuitOptions:
    """How much to read. The defaults suit a page."""

    heads: Collection[HeadId] | None = None  # None is all, here and below
    partners: int | None = _STRONGEST
    words: int | None = 2048
    offset: int = 0


def require_circuits(hooked: HookedModel) -> None:
    require_heads(hooked)
    require_weights(hooked, "circuits")
    # Four float32 factors a head, and room for their tiles.
    numbers = sum(len(layer.head_ids) * layer.d_head for layer in hooked.layers) * hooked.d_model
    require_memory(5 * 4 * numbers, hooked.device, "circuits", "use a machine or a device with more")


def study_circuits(
    tokenizing: Tokenizing, examples: Sequence[Example], seed: int, options: CircuitOptions
) -> Wiring:
    """The wiring without a census around it."""
    hooked = tokenizing.hooked
    patterns = PatternProducts(tokenizing)
    findings: Findings = {}
    notes = []
    try:
        probes = repeat_probes(tokenizing, seed)
    except ManyheadsError as reason:
        notes.append(f"Induction circuits were not sought: {reason}.")
    else:
        findings = repeat_roles(hooked, probes)
    batches = hooked.batches(sorted(examples, key=len))
    observe(hooked, batches, "Patterns", patterns.add)
    alike = likeness(patterns.totals, head_outputs(hooked, batches).covariance)
    wiring = read_wiring(tokenizing, findings, alike, seed, options)
    return replace(wiring, notes=notes + wiring.notes)


def read_wiring(
    tokenizing: Tokenizing, findings: Findings, alike: dict[str, Likeness], seed: int, options: CircuitOptions
) -> Wiring:
    """`findings` name the previous-token and induction heads."""
    hooked = tokenizing.hooked
    streams = Streams(hooked)
    vocabulary = Vocabulary(tokenizing, streams, options.words)
    heads = {}
    factors = []
    for layer in track(hooked.live_layers, "Circuits"):
        maps = layer_maps(hooked, streams, layer, options.offset)
        factors.append(LayerFactors.of(layer, maps))
        indices = [
            index for index, head in enumerate(layer.heads) if options.heads is None or head in options.heads
        ]
        if not indices:
            continue
        maps = maps if options.heads is None else maps.of_heads(indices)
        ov_spectra = maps.ov.spectrum()
        columns = (
            ov_spectra.norm(dim=-1).tolist(),
            vocabulary.copying(layer, maps),
            maps.qk.spectrum().tolist(),
            ov_spectra.tolist(),
            vocabulary.looks_for(layer, maps),
            vocabulary.written(layer, maps),
        )
        for index, *row, written in zip(indices, *columns, strict=True):
            heads[layer.heads[index]] = HeadCircuit(*row, **written)

    scores = composition(streams, factors)
    all_heads = hooked.heads
    for index, head in enumerate(all_heads):
        if head in heads:
            heads[head] = replace(
                heads[head],
                composes_with={
                    port: _partners(all_heads, scores[port][:, index], options.partners) for port in PORTS
                },
                feeds={port: _partners(all_heads, scores[port][index], _STRONGEST) for port in PORTS},
            )
    circuits = []
    if "induction" in findings:
        circuits = induction_circuits(hooked, streams, repeat_probes(tokenizing, seed), findings)
    notes = list(_approximations(hooked, options.offset))
    return Wiring(heads, hooked.d_model**-0.5, circuits, alike, {}, notes)


def _partners(heads: list[HeadId], scores: Tensor, most: int | None) -> list[Partner]:
    values, indices = scores.nan_to_num(-1).sort(descending=True, stable=True)
    ranked = zip(indices[:most].tolist(), values[:most].tolist(), strict=True)
    return [Partner(heads[index], score) for index, score in ranked if score >= 0]


def _approximations(hooked: HookedModel, offset: int) -> Iterator[str]:
    layer = hooked.layers[0]
    yield (
        "Circuits follow direct paths only, without biases or context. Past the first layer, a head's tokens are read "
        "as the first MLP leaves them (effective embeddings). Later MLPs are left out, and so is the first in the "
        "copying score."
    )
    if hooked.has_decoder:
        yield "The decoder's own tokens are read as plain embeddings, so they are a rough guide to its deep heads."
    if has_rope(hooked):
        yield (
            "Under RoPE the QK map depends on the offset. Its spectrum, its tokens and Q- and K-composition are for "
            f"a key {offset} tokens behind the query, which `circuits --offset` sets; induction circuits use the "
            "distance of their probes."
        )
    if not layer.pre_norm:
        yield (
            "This model is post-norm. What a head writes is carried through the scale of every norm on the way to "
            "its reader, with each norm's divisor held fixed, so scores across many layers are approximate."
        )
    if query_key_norms(layer)[0].module is not None:
        yield "The QK-norm's scale is folded in and its divisor is not, so QK figures are approximate."
    if output_norm(layer).module is not None:
        yield (
            "The scale of the norm after attention is folded in and its divisor is not, so OV norms compare only "
            "within a layer."
        )
    if not has_unembedding(hooked):
        yield "The model has no trained unembedding, so there is no copying score and no written token."
    elif hooked.kind == Kind.MASKED:
        yield "Copying and written tokens skip the dense layer before the unembedding, and are approximate."
