"""What every edit does around its own work: read the text, keep a journal, measure before and after."""

from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.data.corpus import Corpus, DataOptions, read_corpus, window_length
from manyheads.edit.calibration.batches import calibrate
from manyheads.edit.fit.fitter import Fitter, choose_precision, ends_by_distilling, require_room
from manyheads.edit.journal import Journal, fingerprint
from manyheads.edit.settings import Effort, FitSettings
from manyheads.edit.working_copy import WorkingCopy
from manyheads.errors import ManyheadsError
from manyheads.evaluation.profile import Profile, profile
from manyheads.evaluation.quality import Quality, held_out_tokens, measure_quality, record_passes
from manyheads.evaluation.task import Task
from manyheads.models.hooks.replay import Replay
from manyheads.models.kinds import LANGUAGE_MODELS, Kind
from manyheads.models.model import HookedModel
from manyheads.runtime.distributed import world_size
from manyheads.units import parse_count

DEFAULT_TOKENS = 16384
DEFAULT_CONTEXT = 256


@dataclass
class EditSession:
    """A verb calls the steps that it needs, in the order in which they stand here."""

    working: WorkingCopy
    command: str
    request: dict[str, Any]  # the user's own settings
    data_options: DataOptions
    seed: int
    resume: str | PathLike[str] | None  # the journal's folder
    teacher: HookedModel | None = None  # the intact model, where that is not the model as it starts
    notes: list[str] = field(default_factory=list)
    corpus: Corpus = field(default_factory=lambda: Corpus([], [], 0))
    reference: list[Replay] = field(default_factory=list)  # the intact model on the held-out text
    _recorded: dict[str, Any] = field(default_factory=dict)

    def read_text(
        self, *, required: bool, tokens: int = DEFAULT_TOKENS, context: int = DEFAULT_CONTEXT
    ) -> Corpus:
        """The user's text. Without any, there is none to fit on, and the built-in prose is the held-out text."""
        hooked = self.working.hooked
        has_data = self.data_options.data is not None
        if required and hooked.kind != Kind.FEATURES:
            Task(hooked).require_scorable(self.command)
        if required and not has_data and hooked.kind != Kind.CAUSAL:
            raise ManyheadsError(
                f"{self.command} needs text like the text that this {hooked.kind} will see; give it with --data"
            )
        if hooked.tokenizer is None or (hooked.kind != Kind.FEATURES and Task(hooked).unscorable):
            return self.corpus
        held_out = held_out_tokens(hooked)
        if has_data:
            self.corpus = read_corpus(
                hooked, self.data_options, tokens=tokens, context=context, held_out=held_out
            )
            if not self.corpus.held_out:
                self.notes.append(
                    "The data is too short to keep any out of the fitting, so quality was not measured."
                )
        elif hooked.kind in LANGUAGE_MODELS:
            context = window_length(hooked, self.data_options, context)
            prose = read_corpus(hooked, DataOptions(), tokens=max(held_out, context), context=context)
            self.corpus = Corpus([], prose.examples, prose.context)
        return self.corpus

    def measure_before(self) -> Profile:
        """Record the intact model on the held-out text, and measure the model as it starts."""
        intact = Task(self.teacher or self.working.hooked)
        if self.corpus.held_out:
            self.reference = record_passes(intact, intact.with_targets(self.corpus.held_out, self.seed))
        return self._profile(Task(self.working.hooked) if self.teacher else None)

    def open_journal(self, settings: Any, sampled_tokens: int = 0) -> Journal:
        """`settings` is a dataclass with the method's own settings, which are also recorded with the edit."""
        self._recorded = {"fit_settings": asdict(settings)}
        # A later release must come to the same list, or it would discard this one's unfinished work.
        inputs = [
            self.command,
            self.request,
            world_size(),
            self.corpus.context,
            sampled_tokens,
            [fingerprint(hooked.model) for hooked in (self.working.hooked, self.teacher) if hooked],
            [[example.ids, example.type_ids, example.decoder_ids] for example in self.corpus.examples],
        ]
        journal = Journal(None if self.resume is None else Path(self.resume), inputs)
        if journal.resumed:
            self.notes.append("Resumed an interrupted run.")
        return journal

    def calibrate(self, settings: FitSettings) -> Fitter:
        """Open the journal, and make the batches that a fit runs on."""
        hooked, corpus = self.working.hooked, self.corpus
        if not corpus.examples:
            sampled_tokens = parse_count(self.data_options.tokens or DEFAULT_TOKENS, "--tokens")
        else:
            # Gradient steps on the user's text alone would forget every other kind.
            sampled_tokens = corpus.tokens if settings.effort == Effort.FULL else 0
        require_room(hooked, corpus.tokens + sampled_tokens, corpus.context, settings)
        if settings.effort == Effort.FULL and not self.teacher and not ends_by_distilling(hooked, settings):
            self.notes.append(
                "On a CPU a model of this size is fitted layer by layer only; heal can take it further."
            )
        journal = self.open_journal(settings, sampled_tokens)
        fast = choose_precision(Task(hooked), corpus.examples or corpus.held_out, self.seed, settings)
        intact = Task(self.teacher or hooked)
        calibration = calibrate(intact, corpus, sampled_tokens, self.seed, settings, journal, fast)
        return Fitter(Task(hooked), calibration, self.seed, settings, journal, fast)

    def measure_after(self) -> Profile:
        self.working.round_to_stored()
        return self._profile(Task(self.working.hooked))

    def finish(self, outcome: dict[str, Any]) -> tuple[Any, str]:
        """The edited model, with this edit and its `outcome` in its record, and the name of its format."""
        request = dict(self.request)
        if self.corpus.examples:
            request |= {"tokens": self.corpus.tokens, "context": self.corpus.context}
        entry = {"command": self.command, "manyheads": version("manyheads"), "settings": request}
        return self.working.finish(entry | self._recorded | outcome)

    def _profile(self, task: Task | None) -> Profile:
        quality = measure_quality(task, self.reference) if self.reference else Quality()
        return profile(self.working.hooked, quality)
