"""What every edit does around its own work: read the text, keep a journal, measure before and after."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.api.edited import Edited
from manyheads.data.corpus import Corpus, DataOptions, read_corpus, window_length
from manyheads.edit.calibration.batches import calibrate
from manyheads.edit.fit.fitter import Fit, Fitter, ends_by_distilling, require_room
from manyheads.edit.fit.precision import choose_precision
from manyheads.edit.journal import Journal, fingerprint
from manyheads.edit.pruning.choosing import groups_of
from manyheads.edit.working_copy import WorkingCopy
from manyheads.errors import ManyheadsError
from manyheads.evaluation.profile import Profile, collapse_warnings, profile
from manyheads.evaluation.quality import Quality, held_out_tokens, measure_quality, record_passes
from manyheads.evaluation.task import Task
from manyheads.models.hooks.replay import Replay
from manyheads.models.kinds import LANGUAGE_MODELS, Kind
from manyheads.runtime.distributed import world_size
from manyheads.units import parse_count

_TOKENS, _CONTEXT = 16384, 256


@dataclass
class EditSession:
    working: WorkingCopy
    command: str
    settings: dict[str, Any]
    data_options: DataOptions
    fit: Fit
    seed: int
    resume: str | PathLike[str] | None
    teacher: Task | None = None  # the intact model, where that is not the model as it starts
    notes: list[str] = field(default_factory=list)

    @cached_property
    def task(self) -> Task:
        return Task(self.working.hooked)

    def require_calibration(self) -> None:
        hooked = self.working.hooked
        if hooked.kind != Kind.FEATURES:
            self.task.require_scorable(self.command)
        if self.data_options.data is None and hooked.kind != Kind.CAUSAL:
            raise ManyheadsError(
                f"{self.command} needs text like the text that this {hooked.kind} will see; give it with --data"
            )

    @cached_property
    def fitter(self) -> Fitter:
        corpus, given = self._corpus, self.data_options.data is not None
        assert corpus is not None, "call require_calibration first"
        if given:
            # Gradient steps on the user's text alone would forget every other kind.
            own_tokens = corpus.tokens if self.fit == Fit.FULL else 0
        else:
            own_tokens = parse_count(self.data_options.tokens or _TOKENS, "--tokens")
        texts = corpus.examples if given else []
        require_room(self.working.hooked, sum(map(len, texts)) + own_tokens, corpus.context, self.fit)
        # A later release must come to the same list, or it would discard this one's unfinished work.
        inputs = [
            self.command,
            self.settings,
            world_size(),
            corpus.context,
            own_tokens,
            [fingerprint(task.hooked.model) for task in (self.task, self.teacher) if task],
            [[example.ids, example.type_ids, example.decoder_ids] for example in texts],
        ]
        journal = Journal(None if self.resume is None else Path(self.resume), inputs)
        if self.fit == Fit.FULL and not self.teacher and not ends_by_distilling(self.working.hooked):
            self.notes.append(
                "On a CPU a model of this size is fitted layer by layer only; heal can take it further."
            )
        if journal.resumed:
            self.notes.append("Resumed an interrupted run.")
        fast = choose_precision(self.task, corpus.examples, self.seed)
        calibration = calibrate(
            self.teacher or self.task, replace(corpus, examples=texts), own_tokens, self.seed, journal, fast
        )
        return Fitter(self.task, calibration, self.seed, journal, fast)

    @cached_property
    def reference(self) -> list[Replay]:
        """The intact model on the held-out text; empty if there is none."""
        corpus = self._corpus
        if corpus is None:
            return []
        held_out = corpus.examples if self.data_options.data is None else corpus.held_out
        if not held_out:
            self.notes.append(
                "The data is too short to keep any out of the fitting, so quality was not measured."
            )
        intact = self.teacher or self.task
        return record_passes(intact, intact.with_targets(held_out, self.seed))

    def begin(self) -> Profile:
        """Measure the model before the edit."""
        return self._profile(self.task if self.teacher else None)

    def finish(self, before: Profile, removed: list[str], specialists: dict[str, list[str]]) -> Edited:
        hooked = self.working.hooked
        self.working.round_to_stored()
        after = self._profile(self.task)
        warnings = collapse_warnings(before, after)
        groups = [
            [[str(layer.heads[index]) for index in group] for group in groups_of(layer.kv_of_head)]
            for layer in hooked.layers
        ]
        text = (
            {"tokens": self._corpus.tokens, "context": self._corpus.context}
            if self.data_options.data is not None and self._corpus
            else {}
        )
        entry = {"command": self.command, "manyheads": version("manyheads"), "settings": self.settings | text}
        entry |= {"removed": removed, "before": vars(before), "after": vars(after), "warnings": warnings}
        model, form = self.working.finish(entry)
        source = Path(hooked.name).resolve() if Path(hooked.name).is_dir() else None
        journal = None if self.resume is None else Path(self.resume)
        return Edited(
            model,
            hooked.tokenizer,
            form,
            before,
            after,
            removed,
            specialists,
            groups,
            self.notes,
            warnings,
            source,
            journal,
        )

    @cached_property
    def _corpus(self) -> Corpus | None:
        hooked = self.working.hooked
        if hooked.tokenizer is None or (hooked.kind != Kind.FEATURES and self.task.unscorable):
            return None
        held_out = held_out_tokens(hooked)
        if self.data_options.data is not None:
            return read_corpus(hooked, self.data_options, tokens=_TOKENS, context=_CONTEXT, held_out=held_out)
        if hooked.kind not in LANGUAGE_MODELS:
            return None
        # The built-in prose is then the held-out text, and is never fitted on.
        context = window_length(hooked, self.data_options, _CONTEXT)
        return read_corpus(hooked, DataOptions(), tokens=max(held_out, context), context=context)

    def _profile(self, task: Task | None) -> Profile:
        quality = measure_quality(task, self.reference) if self.reference else Quality()
        return profile(self.working.hooked, quality)
