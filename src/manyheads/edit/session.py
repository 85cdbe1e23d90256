"""What every edit does around its own work: read the text, keep a journal, measure before and after."""

import json
import sys
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.data.corpus import Corpus, DataOptions, passage_length, read_corpus
from manyheads.data.probes.recall import Purpose
from manyheads.edit.calibration.batches import calibrate
from manyheads.edit.digest import input_digests, version_1_digest
from manyheads.edit.fit.fitter import Fitter, choose_precision, ends_by_distilling, require_room
from manyheads.edit.journal import Journal
from manyheads.edit.settings import FOR_EMBEDDINGS, FOR_IMAGES, Effort, FitSettings
from manyheads.edit.working_copy import WorkingCopy
from manyheads.edit.workload import fit_workload, heal_workload
from manyheads.errors import ManyheadsError
from manyheads.evaluation.abilities.exam import FULL_EXAM_TOKENS, Exam, prepare_exam
from manyheads.evaluation.abilities.scores import Scores, ability_notes, ability_warnings, take_exam
from manyheads.evaluation.estimate import announce_estimate
from manyheads.evaluation.profile import Profile, collapse_warnings, profile
from manyheads.evaluation.quality import Quality, held_out_tokens, measure_quality, record_passes
from manyheads.evaluation.task import Task
from manyheads.files.writing.outputs import check_outputs
from manyheads.launch import is_main_process
from manyheads.models.hooks.replay import Replay
from manyheads.models.kinds import LANGUAGE_MODELS, Kind
from manyheads.models.media import Medium
from manyheads.models.model import HookedModel
from manyheads.units import parse_count

DEFAULT_TOKENS = 16384
DEFAULT_CONTEXT = 256
_EMBEDDING_TOKENS = 65536  # a whole sentence gives it only one example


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
    long_context: int | None = None  # that abilities are examined at, if the verb sets one
    _recorded: dict[str, Any] = field(default_factory=dict)
    _exam: Exam | None = None
    _scores_before: Scores | None = None
    _scores_after: Scores | None = None

    def __post_init__(self) -> None:
        for hooked in self._models():
            self.notes += hooked.notes
        check_outputs([self.resume], self.input_paths())

    def input_paths(self) -> list[Path]:
        """The models' folders and the data's files, which no output may replace."""
        data = self.data_options.data
        items = data if isinstance(data, list | tuple) else [data]
        files = [Path(item) for item in items if isinstance(item, PathLike)]
        folders = [Path(hooked.name) for hooked in self._models() if Path(hooked.name).is_dir()]
        return [path.resolve() for path in folders + files]

    def announce(self, note: str) -> None:
        """A note that the user should also see now, before the long work."""
        self.notes.append(note)
        if is_main_process() and sys.stderr is not None:
            print(f"note: {note}", file=sys.stderr)

    def read_text(
        self, *, required: bool, tokens: int = DEFAULT_TOKENS, context: int = DEFAULT_CONTEXT
    ) -> Corpus:
        """The user's text. Without any, there is none to fit on, and the built-in prose is the held-out text."""
        hooked = self.working.hooked
        has_data = self.data_options.data is not None
        if required and hooked.kind != Kind.FEATURES:
            Task(hooked).require_scorable(self.command)
        if required and not has_data and hooked.kind != Kind.CAUSAL:
            what = (
                "text like the text"
                if hooked.medium == Medium.TEXT
                else f"{hooked.medium} like the {hooked.medium}"
            )
            raise ManyheadsError(
                f"{self.command} needs {what} that this {hooked.kind} will see; give it with --data"
            )
        if hooked.tokenizer is None or (hooked.kind != Kind.FEATURES and Task(hooked).unscorable):
            return self.corpus
        held_out = held_out_tokens(hooked)
        if hooked.pooling:
            tokens = max(tokens, _EMBEDDING_TOKENS)
        if has_data:
            # Speech comes with the intact model's own transcript.
            reader = self.teacher if self.teacher and hooked.medium == Medium.SOUND else hooked
            self.corpus = read_corpus(
                reader, self.data_options, tokens=tokens, context=context, held_out=held_out
            )
            self.notes += self.corpus.notes
            if not self.corpus.held_out:
                self.notes.append(
                    "The data is too short to keep any out of the fitting, so quality was not measured."
                )
        elif hooked.kind in LANGUAGE_MODELS and hooked.medium == Medium.TEXT:
            context = passage_length(hooked, self.data_options, context)
            prose = read_corpus(hooked, DataOptions(), tokens=max(held_out, context), context=context)
            self.corpus = Corpus([], prose.examples, prose.context)
        return self.corpus

    def plan_fit(
        self, settings: FitSettings, *, merging: bool = False, searching: bool = False, steps: int = 0
    ) -> None:
        """Refuse a fit that memory cannot hold, and say what a long one will take. `steps` are those of `heal`."""
        hooked, corpus = self.working.hooked, self.corpus
        size = require_room(hooked, corpus.tokens + self._sampled_tokens(settings), corpus.context, settings)
        tokens = corpus.tokens or self._tokens()
        if steps:
            workload, shorter = heal_workload(hooked, tokens, steps), "lower --steps"
        else:
            workload = fit_workload(hooked, tokens, settings, merging=merging, searching=searching)
            shorter = "lower --tokens" + (", or use --fit quick" if settings.effort == Effort.FULL else "")
        announce_estimate(hooked, workload, corpus.context, shorter, size, editing=True)

    def measure_before(self, long_context: int | None = None) -> Profile:
        """Record the intact model on the held-out text, and measure the model as it starts."""
        hooked = self.working.hooked
        intact = Task(self.teacher or hooked)
        if self.corpus.held_out:
            self.reference = record_passes(intact, intact.with_targets(self.corpus.held_out, self.seed))
        self.long_context = long_context
        self._exam = self.prepare_exam("scoring")
        self._scores_before = take_exam(hooked, self._exam)
        if not self.teacher:
            self.notes += ability_notes(self._scores_before)
        return profile(hooked, self._quality(Task(hooked) if self.teacher else None), self._scores_before)

    def prepare_exam(self, purpose: Purpose) -> Exam | None:
        """Items that test a causal model's abilities, in the held-out text. A smaller `--tokens` gives fewer."""
        if not self.corpus.held_out:
            return None
        # The tokens of `heal` grow with its steps, which are no reason for a longer exam.
        tokens = min(self._tokens(), FULL_EXAM_TOKENS) if self.teacher else self._tokens()
        return prepare_exam(
            self.working.hooked,
            self.corpus.held_out,
            tokens=tokens,
            context=self.corpus.context,
            seed=self.seed,
            long_context=self.long_context,
            purpose=purpose,
        )

    def open_journal(self, settings: Any, sampled_tokens: int = 0) -> Journal:
        """`settings` is a dataclass with the method's own settings, which are also recorded with the edit."""
        hooked = self.working.hooked
        # What only other kinds of model use is left out, so that it can change without discarding this one's work.
        unused = (() if hooked.pooling else FOR_EMBEDDINGS) + (
            () if hooked.medium == Medium.IMAGES else FOR_IMAGES
        )
        used = {name: value for name, value in asdict(settings).items() if name not in unused}
        self._recorded = {"fit_settings": json.loads(json.dumps(used))}
        if self.resume is None:
            return Journal()
        # A later release must come to the same digests, or it would discard this one's unfinished work.
        every_setting = [self.command, self.request, self._recorded, sampled_tokens]
        journal = Journal(
            Path(self.resume),
            input_digests(every_setting, self._models(), self.corpus),
            partial(
                version_1_digest, self.command, self.request, self._models(), self.corpus, sampled_tokens
            ),
        )
        if journal.note:
            self.notes.append(journal.note)
        return journal

    def calibrate(self, settings: FitSettings) -> Fitter:
        """Open the journal, and make the batches that a fit runs on."""
        hooked, corpus = self.working.hooked, self.corpus
        sampled_tokens = self._sampled_tokens(settings)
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
        hooked = self.working.hooked
        self.working.round_to_stored()
        self._scores_after = take_exam(hooked, self._exam)
        return profile(hooked, self._quality(Task(hooked)), self._scores_after, self._scores_before)

    def warnings(self, before: Profile, after: Profile) -> list[str]:
        abilities = ability_warnings(self._scores_before, self._scores_after)
        return [*collapse_warnings(before, after), *abilities, *self.working.timestamp_warnings()]

    def finish(self, outcome: dict[str, Any]) -> tuple[Any, str]:
        """The edited model, with this edit and its `outcome` in its record, and the name of its format."""
        request = dict(self.request)
        if self.corpus.examples:
            request["tokens"] = self.corpus.tokens
            request.setdefault("context", self.corpus.context)
        entry = {"command": self.command, "manyheads": version("manyheads"), "settings": request}
        return self.working.finish(entry | self._recorded | outcome)

    def _sampled_tokens(self, settings: FitSettings) -> int:
        if not self.corpus.examples:
            return self._tokens()
        # Gradient steps on the user's text alone would forget every other kind.
        return self.corpus.tokens if settings.effort == Effort.FULL else 0

    def _quality(self, task: Task | None) -> Quality:
        return measure_quality(task, self.reference) if self.reference else Quality()

    def _models(self) -> list[HookedModel]:
        return [hooked for hooked in (self.working.hooked, self.teacher) if hooked]

    def _tokens(self) -> int:
        return parse_count(self.data_options.tokens or DEFAULT_TOKENS, "--tokens")
