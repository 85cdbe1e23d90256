"""`manyheads.trace`."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.analysis.tracing.circuit import CircuitSearch
from manyheads.analysis.tracing.effects import Patches, trace_effects
from manyheads.analysis.tracing.receivers import find_receivers
from manyheads.analysis.tracing.shown import show_prompts, start_token
from manyheads.analysis.tracing.task import Metric
from manyheads.analysis.tracing.workload import trace_workload
from manyheads.api.traced import Trace
from manyheads.compute.onednn import fast_float32
from manyheads.data.prompts import tokenize_prompts
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.evaluation.estimate import announce_estimate
from manyheads.files.text.prompts import Prompt, read_prompts, require_corrupt
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.models.hooks.graph import Decoder
from manyheads.models.model import HookedModel

__all__ = ["PromptSource", "Trace", "given_prompts", "trace"]

PromptSource = str | PathLike[str] | Sequence[Mapping[str, Any]]

_KEPT_EDGES = 1000


def trace(
    model: ModelSource,
    *,
    prompts: PromptSource,
    tokenizer: Any = None,
    metric: Metric | None = None,
    by_position: bool = False,
    to: str | Sequence[str] | None = None,
    denoise: bool = False,
    patching: bool = True,
    edges: bool = False,
    keep_edges: int | None = None,
    bos: bool = True,
    seed: int = 0,
    encoding: str | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> Trace:
    """Find the heads behind a task and, with `edges`, the circuit that they form.

    `prompts` is a file, or a list of dicts, with `prompt` or `messages`, `answer` and, optionally, `wrong`, `corrupt`
    and `marks`. `metric(last_logits, rows)` gives one number a row, and takes the place of the answers.

    `by_position` also patches one position, or one mark, at a time. `to` names inputs such as "L9H9.q", and adds each
    node's effect along the paths into them. With `denoise`, clean outputs go into the corrupted run. `patching=False`
    leaves out the patch effects, which take most of the time.

    The circuit has `keep_edges` edges, 1,000 by default, which are chosen on half of the prompts and tested on the
    rest; `seed` decides the halves.
    """
    if metric is not None and not callable(metric):
        raise ManyheadsError(f"metric is a function of the last logits and the rows, not {metric!r}")
    if keep_edges is not None and (not isinstance(keep_edges, Integral) or keep_edges < 0):
        raise ManyheadsError(f"--keep-edges is a whole number of edges, 0 or more, not {keep_edges!r}")
    if (by_position or denoise) and not patching and to is None:
        raise ManyheadsError(
            "--by-position and --denoise need patches to run; leave out --no-patching, or add --to"
        )
    edges = edges or keep_edges is not None
    rows = given_prompts(prompts, encoding, with_answers=metric is None)
    require_corrupt(rows, {"--edges": edges, "--to": to, "--by-position": by_position, "--denoise": denoise})

    load_options = LoadOptions(device, dtype, trust_remote_code, revision=revision)
    with open_model(model, tokenizer, load_options) as hooked, fast_float32(hooked.model):
        tokenizing = Tokenizing(hooked, bos)
        patches = Patches(patching, None if to is None else find_receivers(hooked, to), by_position, denoise)
        tokenized, notes = tokenize_prompts(tokenizing, rows)
        search = CircuitSearch(_decoder_for_edges(hooked), tokenized, metric, seed) if edges else None
        workload = trace_workload(hooked, tokenized, patches, edges=edges)
        longest = max(len(prompt.example) for prompt in tokenized)
        announce_estimate(
            hooked, workload, longest, "give fewer --prompts", search.working_bytes if search else None
        )
        circuit = None
        shown = []
        if search:
            circuit = search.find(_KEPT_EDGES if keep_edges is None else int(keep_edges))
            shown = show_prompts(hooked, [tokenized[index] for index in circuit.measured_on], circuit.heads)
        del search  # with the runs that it keeps
        return Trace(
            hooked.name,
            start_token(hooked, tokenized, tokenizing.special_ids),
            patches,
            trace_effects(hooked, tokenized, metric, patches),
            circuit,
            shown,
            hooked.notes + tokenizing.notes() + notes,
            inputs=[model, prompts],
        )


def given_prompts(
    prompts: PromptSource, encoding: str | None = None, *, with_answers: bool = True
) -> list[Prompt]:
    source = Path(prompts) if isinstance(prompts, str | PathLike) else prompts
    return read_prompts(source, encoding, with_answers=with_answers)


def _decoder_for_edges(hooked: HookedModel) -> Decoder:
    try:
        return Decoder(hooked, "--edges")
    except ManyheadsError as error:
        raise ManyheadsError(f"{error}. Leave out --edges for each head's effects") from None
