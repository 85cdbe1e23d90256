"""The items that a model is examined on. The intact and the edited model get the same ones."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from manyheads.data.probes.facts import facts
from manyheads.data.probes.recall import Purpose, RecallDocument, answer_tokens, recall_documents
from manyheads.data.prose import built_in_prose
from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.abilities.ability import Context
from manyheads.models.batch import UNSCORED, Example
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel

FULL_EXAM_TOKENS = 16384  # a smaller budget gets fewer facts and a shorter long context
LONG_CONTEXT = 2048
_SHORT_CONTEXT = 256
_LONG_DOCUMENTS_SHARE = 1 / 8  # of the budget
_SHORT_DOCUMENTS_SHARE = 1 / 32
_MOST_DOCUMENTS = 4  # of one length
_TOKENS_PER_NEEDLE = 72
_TOKENS_PER_QUOTE = 400
_FILLER_SHARE = 3 / 4  # of a document, at most; the rest is needles and questions
_FEWEST_NEEDLES = 6
_FEWEST_FACTS = 4
_BRIEF_FACTS = 80
_BRIEF_DOCUMENTS = 2
_SAMPLE_TOKENS = 24
_FEWEST_SAMPLE_TOKENS = 2
_BUDGET_PER_SAMPLE_TOKEN = 128


@dataclass(frozen=True)
class Exam:
    documents: dict[
        Context, list[RecallDocument]
    ]  # there are no short ones where the long ones are short already
    facts: list[Example]  # with targets on the answers
    sample_tokens: int
    fresh_tokens: int  # how much filler a document can hold before its text starts over

    def brief(self) -> "Exam":
        """Enough to tell whether an ability has collapsed, in about half the time."""
        documents: dict[Context, list[RecallDocument]] = {"long": self.documents["long"][:_BRIEF_DOCUMENTS]}
        return replace(self, documents=documents, facts=self.facts[:_BRIEF_FACTS], sample_tokens=0)


def prepare_exam(
    hooked: HookedModel,
    text: Sequence[Example],
    *,
    tokens: int,
    context: int,
    seed: int,
    long_context: int | None = None,
    purpose: Purpose = "scoring",
) -> Exam | None:
    """Items for a causal model, with `text` as the documents' filler. Other kinds of model get None.

    `tokens` and `context` are the edit's own budget and window, which set the exam's size.
    """
    if hooked.kind != Kind.CAUSAL or hooked.tokenizer is None:
        return None
    tokenizing = Tokenizing(hooked)
    long_tokens = round(_LONG_DOCUMENTS_SHARE * tokens)
    if long_context is None:
        long_context = max(context, _SHORT_CONTEXT, min(LONG_CONTEXT, long_tokens))
    long_context = min(long_context, hooked.context)
    short_context = min(context, _SHORT_CONTEXT)
    filler = _filler(tokenizing, text, long_context)

    def documents(length: int, total: int, least_filler: int) -> list[RecallDocument]:
        return recall_documents(
            tokenizing,
            filler,
            min(max(1, total // length), _MOST_DOCUMENTS),
            length,
            purpose=purpose,
            seed=seed,
            needles=max(_FEWEST_NEEDLES, length // _TOKENS_PER_NEEDLE),
            quotes=max(1, length // _TOKENS_PER_QUOTE),
            least_filler=least_filler,
        )

    # Perplexity is scored on the long documents' filler, so the needles must leave some.
    by_context: dict[Context, list[RecallDocument]] = {}
    by_context["long"] = documents(long_context, long_tokens, long_context // 4)
    if 2 * short_context <= long_context:
        by_context["short"] = documents(short_context, round(_SHORT_DOCUMENTS_SHARE * tokens), 1)
    sample_tokens = min(max(_FEWEST_SAMPLE_TOKENS, tokens // _BUDGET_PER_SAMPLE_TOKEN), _SAMPLE_TOKENS)
    quoted = sum(len(quote.source) for quote in by_context["long"][0].quotes)
    # Twice what is quoted is more than enough for the cues, and for special tokens that were dropped.
    fresh_tokens = max(0, sum(map(len, filler)) - 2 * quoted)
    return Exam(
        by_context,
        _facts(tokenizing, purpose, min(1, tokens / FULL_EXAM_TOKENS)),
        sample_tokens,
        fresh_tokens,
    )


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
