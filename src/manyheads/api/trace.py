"""`manyheads.trace`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.analysis.tracing.effects import Effects, trace_effects
from manyheads.api.result import Result
from manyheads.data.prompts import tokenize_prompts
from manyheads.data.tokenizing import Tokenizing
from manyheads.files.prompts import Prompt, read_prompts
from manyheads.heads import HeadId, parse_head, require_known
from manyheads.models.loading import LoadOptions
from manyheads.models.opening import ModelSource, open_model
from manyheads.report.tables import html_table

PromptSource = str | PathLike[str] | Sequence[Mapping[str, str]]

_SHOWN = 20


@dataclass(frozen=True)
class TracedHead:
    id: str
    direct_effect: float | None
    patch_effect: float | None


class Trace(Result):
    """Each head's effect on the right answer's logit less the wrong one's. `trace["L9H9"]` is one head."""

    def __init__(
        self, model: str, ids: list[HeadId], prompts: int, effects: Effects, notes: list[str]
    ) -> None:
        self.model = model
        self.prompts = prompts
        self.accuracy = effects.accuracy
        self.logit_difference = effects.logit_difference
        self.corrupt_logit_difference = effects.corrupt_logit_difference
        self._heads = {id: TracedHead(str(id), effects.direct.get(id), effects.patched.get(id)) for id in ids}
        self.heads = list(self._heads.values())
        self.notes = notes + effects.notes

    def __getitem__(self, head: str) -> TracedHead:
        wanted = parse_head(head)
        require_known([wanted], list(self._heads))
        return self._heads[wanted]

    def __repr__(self) -> str:
        return f"<Trace of {len(self.heads)} heads of {self.model} on {self.prompts} prompts>"

    def _repr_html_(self) -> str:
        return html_table(*summary(self))

    def _fields(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompts": self.prompts,
            "accuracy": self.accuracy,
            "logit_difference": self.logit_difference,
            "corrupt_logit_difference": self.corrupt_logit_difference,
            "heads": [vars(head) for head in self.heads],
            "notes": self.notes,
        }


def summary(traced: Trace) -> tuple[list[str], list[list[str]], list[str]]:
    """The header, rows and notes of a table of the heads with the largest effects, of either sign."""
    effects = {head.id: (head.direct_effect, head.patch_effect) for head in traced.heads}
    largest = sorted(effects, key=lambda head: -max(abs(effect or 0) for effect in effects[head]))[:_SHOWN]
    rows = [[head, *("" if size is None else f"{size:+.3f}" for size in effects[head])] for head in largest]
    overall = (
        f"The right answer leads by {traced.logit_difference:.2f} logits, and wins on {traced.accuracy:.0%} of the "
        "prompts. "
    )
    if traced.corrupt_logit_difference is None:
        overall += "Add a `corrupt` field for patch effects."
    else:
        overall += f"On the corrupted prompts it leads by {traced.corrupt_logit_difference:.2f}."
    return ["Head", "Direct effect", "Patch effect"], rows, [overall, *traced.notes]


def given_prompts(prompts: PromptSource) -> list[Prompt]:
    return read_prompts(Path(prompts) if isinstance(prompts, str | PathLike) else prompts)


def trace(
    model: ModelSource,
    *,
    prompts: PromptSource,
    tokenizer: Any = None,
    bos: bool = True,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> Trace:
    """Find the heads behind a task.

    `prompts` is a file, or a list of dicts, with `prompt`, `answer`, `wrong` and, for patching, `corrupt`.
    """
    rows = given_prompts(prompts)
    with open_model(model, tokenizer, LoadOptions(device, dtype, trust_remote_code)) as hooked:
        tokenized, notes = tokenize_prompts(Tokenizing(hooked, bos), rows)
        return Trace(hooked.name, hooked.heads, len(rows), trace_effects(hooked, tokenized), notes)
