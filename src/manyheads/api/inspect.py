"""`manyheads.inspect` and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from manyheads.analysis.census import CensusOptions, take_census
from manyheads.analysis.importance.registry import DEFAULT_METHOD, method_named
from manyheads.analysis.inspection import Inspection, LayerOutline
from manyheads.analysis.media_census import take_media_census
from manyheads.analysis.roles.registry import ROLES
from manyheads.analysis.shown import attention_maps, prepare_texts
from manyheads.analysis.shown_media import shown_media
from manyheads.analysis.statistics import all_statistics
from manyheads.api.circuits import FoundCircuit
from manyheads.api.result import Result, head_row, index_of, paths_among, require_plottable, with_ids
from manyheads.api.trace import PromptSource, given_prompts
from manyheads.compute.onednn import fast_float32
from manyheads.data.corpus import Corpus, DataOptions, read_corpus
from manyheads.data.prompts import tokenize_prompts
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.evaluation.estimate import announce_estimate
from manyheads.files.tables.coref import read_coref
from manyheads.files.text.records import Columns
from manyheads.files.text.treebank import read_treebank
from manyheads.files.writing.atomic import write_file
from manyheads.files.writing.csv_output import write_csv
from manyheads.files.writing.outputs import check_outputs
from manyheads.heads import HeadId
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.report.page.data import notebook_html, page_html

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TOKENS = 2048
_CONTEXT = 128
_PROBE_TOKENS = 7000  # about as many as the roles' probes take
_SHOWN_INPUTS = 2  # images, or stretches of sound
_NOTHING_SHOWN = {
    Medium.IMAGES: "The page holds none of your images, and so no attention patterns. To see them, name an image "
    "with --image, or add --show-data.",
    Medium.SOUND: "The page holds none of your recordings, and so no attention patterns. To see them, name a "
    "recording with --audio, or add --show-data.",
}


@dataclass(frozen=True)
class InspectedHead:
    id: str
    roles: list[str]
    scores: dict[str, float]
    chance: dict[str, float | None]
    thresholds: dict[str, float]
    importance: float | None
    withheld: dict[str, str]  # by role: why it lacks a label whose threshold it passes


@dataclass(frozen=True)
class RelationHead:
    head: str
    direction: str
    accuracy: float
    baseline: float  # the accuracy of the best fixed offset
    offset: int  # that offset, in words
    count: int


@dataclass(frozen=True)
class CoreferenceHead:
    head: str
    accuracy: float
    baseline: float  # the accuracy of the nearer candidate
    count: int


class Census(Result):
    """Every head's roles, scores and importance. `census["L5H5"]` is one head."""

    def __init__(
        self, inspection: Inspection, inputs: Sequence[object] = (), notes: Sequence[str] = ()
    ) -> None:
        self._inspection = inspection
        self._inputs = paths_among(inputs)
        self.heads = [self._describe(head) for head in inspection.heads]
        self._score_names = list(dict.fromkeys(name for head in self.heads for name in head.scores))
        measured = inspection.measured
        self.syntax = {relation: RelationHead(**with_ids(best)) for relation, best in measured.syntax.items()}
        self.coreference = CoreferenceHead(**with_ids(measured.coreference)) if measured.coreference else None
        circuits = measured.wiring.induction_circuits if measured.wiring else []
        self.induction_circuits = [FoundCircuit(**with_ids(circuit)) for circuit in circuits]
        # Only the notes of the inspection go into the page. These others name the user's files and columns.
        self.notes = [*notes, *measured.notes]

    def __getitem__(self, head: str) -> InspectedHead:
        return self.heads[index_of(head, self._inspection.heads)]

    def __repr__(self) -> str:
        return f"<Census of {len(self.heads)} heads of {self._inspection.model}>"

    def with_role(self, role: str) -> list[str]:
        """The ids of the heads that have this role, the clearest case first."""
        if role not in ROLES:
            raise ManyheadsError(f"there is no role {role!r}; the roles are {', '.join(ROLES)}")
        return [str(head) for head in self._inspection.measured.heads_with(role)]

    def plot(self, score: str = "importance") -> "Figure":
        """A map of one role, one statistic or the importance, with layers down and heads across."""
        from manyheads.report.plots.figures import head_map

        rows = {head.id: self._numbers(head) for head in self.heads}
        measured = {name: None for row in rows.values() for name, value in row.items() if value is not None}
        require_plottable(score, measured)
        values = {head: row[score] for head, row in rows.items()}
        model = self._inspection.model
        if score == "importance":
            return head_map(values, "Importance (nats a prediction)", model, log=True)
        if score not in ROLES:
            statistic = all_statistics()[score]
            label = f"{statistic.title} ({statistic.unit})" if statistic.unit else statistic.title
            return head_map(values, label, model, log=statistic.logarithmic)
        label = f"{ROLES[score].title} score"
        return head_map(values, label, model, marked=self.with_role(score), marked_label="Has the role")

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page: one HTML file that works offline."""
        check_outputs([path], self._inputs)
        write_file(Path(path), page_html(self._inspection))

    def save_csv(self, path: str | PathLike[str]) -> None:
        """Write one row a head."""
        check_outputs([path], self._inputs)
        header = ["id", "roles", *self._numbers(self.heads[0])]
        rows = ([head.id, " ".join(head.roles), *self._numbers(head).values()] for head in self.heads)
        write_csv(Path(path), header, rows)

    def _numbers(self, head: InspectedHead) -> dict[str, float | None]:
        """Its importance, and every score that any head has."""
        return {"importance": head.importance} | {name: head.scores.get(name) for name in self._score_names}

    def _rows(self) -> list[dict[str, Any]]:
        return [
            head_row(head.id, {"roles": " ".join(head.roles), **self._numbers(head)}) for head in self.heads
        ]

    def _repr_html_(self) -> str:
        return notebook_html(self._inspection)

    def _fields(self) -> dict[str, Any]:
        inspection = self._inspection
        verdicts = inspection.measured.wiring.writes_little if inspection.measured.wiring else {}
        return {
            "model": inspection.model,
            "tokens": inspection.tokens,
            "heads": [vars(head) for head in self.heads],
            "layer_windows": {layer.name: layer.plan.sliding_window for layer in inspection.layers},
            "syntax": {relation: vars(best) for relation, best in self.syntax.items()},
            "coreference": vars(self.coreference) if self.coreference else None,
            "induction_circuits": [vars(circuit) for circuit in self.induction_circuits],
            "writes_little": {name: with_ids(verdict) for name, verdict in verdicts.items()},
            "notes": self.notes,
        }

    def _describe(self, head: HeadId) -> InspectedHead:
        measured = self._inspection.measured
        evidence = measured.evidence_for(head)
        statistics = {name: values[head] for name, values in measured.statistics.items() if head in values}
        return InspectedHead(
            str(head),
            measured.roles_of(head),
            {role: found.score for role, found in evidence.items()} | statistics,
            {role: found.chance for role, found in evidence.items()},
            {role: found.threshold for role, found in evidence.items()},
            measured.importance.get(head),
            {role: found.withheld for role, found in evidence.items() if found.withheld},
        )


def inspect(
    model: ModelSource,
    *,
    tokenizer: Any = None,
    text: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    image: Any = None,
    audio: Any = None,
    data: Any = None,
    show_data: bool = False,
    column: str | None = None,
    pair_column: str | None = None,
    target_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    tokens: int | str | None = None,
    context: int | str | None = None,
    treebank: str | PathLike[str] | None = None,
    coref: str | PathLike[str] | None = None,
    rank: str | Sequence[str] | None = None,
    prompts: PromptSource | None = None,
    bos: bool = True,
    device: str = "auto",
    dtype: str = "auto",
    seed: int = 0,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Census:
    """Measure every head's roles, importance and circuits.

    `text` is what the page shows, with `target` as the decoder's side in an encoder-decoder. `data` is what is
    measured, in place of the built-in prose; `treebank` and `coref` likewise replace the built-in probes of syntax
    and coreference. `rank` names further methods of importance, and `prompts` adds what `trace` measures.
    For a vision or speech model, `data` holds the images or the sound, and `image` or `audio` is one that the page
    shows. Without `data`, that one is also what is measured.

    Pages get passed on, so the page holds nothing of `data` unless `show_data` asks for its passages, or for its
    first images or recordings.
    """
    columns = Columns(column, pair_column, target_column, label_column)
    data_options = DataOptions(data, columns, tokens, context, encoding)
    methods = _listed(rank) or ()
    for method in methods:
        method_named(method)
    data_left_out = data is not None and not show_data
    notes: list[str] = []
    sentences = (
        None if treebank is None else list(read_treebank(Path(treebank), encoding=encoding, notes=notes))
    )
    pronouns = None if coref is None else list(read_coref(Path(coref), encoding=encoding, notes=notes))
    task_prompts = None if prompts is None else given_prompts(prompts, encoding)
    load_options = LoadOptions(device, dtype, trust_remote_code, revision, read_only=True)
    with open_model(model, tokenizer, load_options) as hooked, fast_float32(hooked.model):
        to_show = _media_to_show(hooked, image, audio)
        if hooked.medium == Medium.TEXT:
            tokenizing = Tokenizing(hooked, bos)
            shown_texts = prepare_texts(tokenizing, _listed(text), _listed(target))
            corpus = read_corpus(hooked, data_options, tokens=_TOKENS, context=_CONTEXT)
            tokenized, prompt_notes = tokenize_prompts(tokenizing, task_prompts) if task_prompts else ([], [])
            _announce(hooked, corpus, methods, _PROBE_TOKENS)
            options = CensusOptions(sentences, pronouns, methods, tokenized, dtype, not data_left_out)
            measured = take_census(tokenizing, corpus.examples, seed, options)
            notes += [*prompt_notes, *tokenizing.notes()]
            shown = [(each, attention_maps(tokenizing, each)) for each in shown_texts]
        else:
            _refuse_text(hooked, text=text, target=target, treebank=treebank, coref=coref, prompts=prompts)
            if data is None and to_show:
                data_options = replace(data_options, data=to_show)
            corpus = read_corpus(hooked, data_options, tokens=_TOKENS, context=_CONTEXT)
            shown_inputs = [] if data_left_out else corpus.examples[:_SHOWN_INPUTS]
            if data is not None and to_show:
                named = read_corpus(
                    hooked, DataOptions(to_show, encoding=encoding), tokens=_TOKENS, context=_CONTEXT
                )
                shown_inputs = [*named.examples[:_SHOWN_INPUTS], *shown_inputs]
            if not shown_inputs:
                notes.append(_NOTHING_SHOWN[hooked.medium])
            _announce(hooked, corpus, methods, 2 * corpus.tokens)
            measured = take_media_census(hooked, corpus.examples, seed, methods)
            shown = shown_media(hooked, shown_inputs)
        outlines = [
            LayerOutline(layer.name, layer.stack, layer.heads, layer.causal, layer.plan)
            for layer in hooked.layers
        ]
        measured.notes[:0] = [*hooked.notes, *_local_layer_notes(outlines)]
        config = hooked.config_fields()
        inspection = Inspection(
            hooked.name,
            hooked.kind,
            config,
            outlines,
            corpus.tokens,
            data_options.data is None,
            measured,
            shown,
            hooked.medium,
            data_left_out,
        )
    return Census(inspection, [model, data, image, audio, treebank, coref, prompts], [*corpus.notes, *notes])


def _announce(hooked: HookedModel, corpus: Corpus, methods: Sequence[str], other_tokens: int) -> None:
    passes = sum(method_named(method).passes(len(hooked.heads)) for method in {DEFAULT_METHOD, *methods})
    announce_estimate(hooked, passes * corpus.tokens + other_tokens, corpus.context, "lower --tokens")


def _media_to_show(hooked: HookedModel, image: Any, audio: Any) -> list[Any]:
    to_show = []
    for flag, medium, value in (("image", Medium.IMAGES, image), ("audio", Medium.SOUND, audio)):
        if value is None:
            continue
        if hooked.medium != medium:
            raise ManyheadsError(
                f"--{flag} is for models of {medium}, and {hooked.name} reads {hooked.medium}"
            )
        to_show.append(Path(value) if isinstance(value, str) else value)
    return to_show


def _refuse_text(hooked: HookedModel, **given: object) -> None:
    for flag, value in given.items():
        if value:
            raise ManyheadsError(
                f"--{flag} is for models of text, and {hooked.name} reads {hooked.medium}; give those with --data"
            )


def _local_layer_notes(layers: Sequence[LayerOutline]) -> list[str]:
    local = [layer for layer in layers if layer.plan.sliding_window]
    whole = [layer.name for layer in layers if not layer.plan.sliding_window]
    if not local or not whole:
        return []
    window = local[0].plan.sliding_window
    return [
        f"{len(local)} of {len(layers)} layers are local: a token sees only those less than {window} away. "
        f"The global layers are {', '.join(whole)}."
    ]


def _listed(texts: str | Sequence[str] | None) -> Sequence[str] | None:
    return [texts] if isinstance(texts, str) else texts or None
