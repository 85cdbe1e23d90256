"""The items that a model's abilities are scored on. The intact and the edited model get the same ones."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from manyheads.data.probes.facts import facts
from manyheads.data.probes.long_tasks import REPLY_TOKENS, TASKS, TaskSample, task_sample
from manyheads.data.probes.needles import Purpose
from manyheads.data.probes.recall import RecallDocument, answer_tokens, recall_documents
from manyheads.data.prose import built_in_prose
from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.abilities.ability import Context
from manyheads.evaluation.reading import greedy_replies
from manyheads.models.batch import UNSCORED, Example
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel

FULL_REPORT_TOKENS = 16384  # a smaller budget gets fewer facts and a shorter long context
LONG_CONTEXT = 2048
_SHORT_CONTEXT = 256
_LONG_DOCUMENTS_SHARE = 1 / 8  # of the budget
_SHORT_DOCUMENTS_SHARE = 1 / 32
_MOST_DOCUMENTS = 4  # of one length
_VALIDATION_DOCUMENTS = 2
_TOKENS_PER_NEEDLE = 72
_TOKENS_PER_QUOTE = 400
_FILLER_SHARE = 3 / 4  # of a document, at most; the rest is needles and questions
_FEWEST_NEEDLES, _MOST_NEEDLES = 6, 256  # in one document
_MOST_QUOTES = 32
_FEWEST_FACTS = 4
_FEWEST_SAMPLE_TOKENS, _SAMPLE_TOKENS = 2, 24
_BUDGET_PER_SAMPLE_TOKEN = 128

_SHORTEST_TASKS = 1024
_TRIAL_LENGTH = 448  # at which a model first shows that it understands a task
_PASSING_SHARE = 0.5
_MOST_TASK_SAMPLES = 32


@dataclass(frozen=True)
class ReportSize:
    tokens: int  # the verb's own budget of text, which the number of items follows
    context: int  # the length of its passages
    seed: int
    long_context: int | None = None  # the length that the model is made for, if there is one


@dataclass(frozen=True)
class Items:
    contexts: dict[str, int]  # the tokens in each kind of text
    documents: dict[Context, list[RecallDocument]]  # no short ones where the long ones are short already
    fresh_tokens: int  # how much filler a document can hold before its text starts over
    facts: list[Example]  # with targets on the answers
    sample_tokens: int = 0
    tasks: dict[str, list[TaskSample]] = field(
        default_factory=dict
    )  # those that the intact model understands


def make_items(
    hooked: HookedModel, text: Sequence[Example], size: ReportSize, purpose: Purpose = "scoring"
) -> Items | None:
    """Items for a causal model, with `text` as the documents' filler. Other kinds of model get None.

    Validation only has to show a collapse, and is repeated often, so it gets fewer.
    """
    if hooked.kind != Kind.CAUSAL or hooked.tokenizer is None:
        return None
    tokenizing = Tokenizing(hooked)
    long_tokens = round(_LONG_DOCUMENTS_SHARE * size.tokens)
    long = size.long_context or max(size.context, _SHORT_CONTEXT, min(LONG_CONTEXT, long_tokens))
    long = min(long, hooked.context)
    short = min(size.context, _SHORT_CONTEXT)
    filler = _filler(tokenizing, text, long)

    def documents(length: int, total: int, least_filler: int) -> list[RecallDocument]:
        return recall_documents(
            tokenizing,
            filler,
            min(max(1, total // length), _MOST_DOCUMENTS if purpose == "scoring" else _VALIDATION_DOCUMENTS),
            length,
            purpose=purpose,
            seed=size.seed,
            needles=min(max(_FEWEST_NEEDLES, length // _TOKENS_PER_NEEDLE), _MOST_NEEDLES),
            quotes=min(max(1, length // _TOKENS_PER_QUOTE), _MOST_QUOTES),
            least_filler=least_filler,
        )

    # Perplexity is scored on the long documents' filler, so the needles must leave some.
    by_context: dict[Context, list[RecallDocument]] = {"long": documents(long, long_tokens, long // 4)}
    contexts = {"long": long}
    quoted = sum(len(quote.source) for quote in by_context["long"][0].quotes)
    # Twice what is quoted is more than enough for the cues, and for special tokens that were dropped.
    fresh_tokens = max(0, sum(map(len, filler)) - 2 * quoted)
    known = _facts(tokenizing, purpose, min(1, size.tokens / FULL_REPORT_TOKENS))
    if purpose != "scoring":
        return Items(contexts, by_context, fresh_tokens, known)

    if 2 * short <= long:
        by_context["short"] = documents(short, round(_SHORT_DOCUMENTS_SHARE * size.tokens), 1)
        contexts["short"] = short
    tasks = {}
    if (length := min(size.long_context or size.context, hooked.context)) >= _SHORTEST_TASKS:
        tasks = _tasks(tokenizing, filler, length, size)
        contexts["tasks"] = length
    sample_tokens = min(max(_FEWEST_SAMPLE_TOKENS, size.tokens // _BUDGET_PER_SAMPLE_TOKEN), _SAMPLE_TOKENS)
    return Items(contexts, by_context, fresh_tokens, known, sample_tokens, tasks)


def _tasks(
    tokenizing: Tokenizing, filler: Sequence[Example], length: int, size: ReportSize
) -> dict[str, list[TaskSample]]:
    """One batch of short samples shows which tasks are worth reading a long text for."""
    prose = [token for example in filler for token in example.ids if token not in tokenizing.special_ids]
    prose = prose or tokenizing.ordinary_ids
    trials = [task_sample(tokenizing, task, prose, _TRIAL_LENGTH, "trial") for task in TASKS]
    prompts = [[*trial.text, *trial.questions[-1].ids] for trial in trials]
    replies = greedy_replies(tokenizing.hooked, prompts, [REPLY_TOKENS] * len(prompts))
    count = min(max(1, size.tokens // (len(TASKS) * length)), _MOST_TASK_SAMPLES)
    return {
        task: [task_sample(tokenizing, task, prose, length, f"{size.seed} {index}") for index in range(count)]
        for task, trial, reply in zip(TASKS, trials, replies, strict=True)
        if fmean(trial.questions[-1].scores(reply)) >= _PASSING_SHARE
    }


def _filler(tokenizing: Tokenizing, text: Sequence[Example], length: int) -> Sequence[Example]:
    """`text`, unless that is too short for a document and the built-in prose is longer."""
    given = sum(map(len, text))
    if given >= _FILLER_SHARE * length:
        return text
    prose = Example(tokenizing.token_ids("".join(record.text for record in built_in_prose())))
    return [prose] if len(prose) > given else text


def _facts(tokenizing: Tokenizing, purpose: Purpose, share: float) -> list[Example]:
    every = facts(purpose)
    # A fixed order, so that runs with other seeds are scored on the same facts.
    chosen = random.Random(0).sample(every, max(_FEWEST_FACTS, round(share * len(every))))
    start = tokenizing.default_specials[0]
    examples = []
    for fact in chosen:
        # Heads park their attention on the first token, and a model hardly reads a word that stands there.
        ids, answer = answer_tokens(tokenizing, f"\n{fact.prompt}", fact.answer)
        given = [*start, *ids[: answer.start]]
        wanted = ids[answer.start :]
        if wanted and len(given) + len(wanted) <= tokenizing.hooked.context:
            examples.append(Example([*given, *wanted[:-1]], targets=[UNSCORED] * (len(given) - 1) + wanted))
    return examples
