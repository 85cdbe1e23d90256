"""The summary of `explain`: the largest parts of a prediction, of each token of an answer, or of a score."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, TypeVar

from manyheads.report.summaries.blocks import Summary, Table

if TYPE_CHECKING:
    from manyheads.analysis.explaining.parts import Part
    from manyheads.analysis.explaining.predictions import Prediction
    from manyheads.analysis.explaining.scores import Score
    from manyheads.api.explain import Explanation

Row = TypeVar("Row")

_RAISING, _LOWERING = 6, 2
_DIRECT = (
    "These are direct effects, with each norm's scale held. What a head does through later heads and MLPs is counted "
    "as theirs."
)


def explanation_summary(explanation: "Explanation") -> Summary:
    if explanation.focus:
        summary = _score(explanation, explanation.focus)
    elif len(explanation.answer) == 1:
        summary = _prediction(explanation, explanation.answer[0])
    else:
        summary = _answer(explanation)
    return [*summary, _DIRECT, *explanation.notes]


def _prediction(explanation: "Explanation", prediction: "Prediction") -> Summary:
    sources = _sources(explanation, prediction)
    from_heads = sum(effect for _, effect in sources)
    from_mlps = sum(effect for node, effect in prediction.by_node.items() if "MLP" in node)
    parts = [
        [part.node, _at(explanation.source_token(part), part.source), f"{part.effect:+.3f}"]
        for part in _ends(prediction.parts)
    ]
    return [
        f"{prediction.token!r} has a probability of {prediction.probability:.1%}. Its logit is "
        f"{prediction.logit:+.2f} from the vocabulary's mean: {from_heads:+.2f} that heads read from tokens, "
        f"{from_mlps:+.2f} from MLPs, and {prediction.logit - from_heads - from_mlps:+.2f} from the rest.",
        Table(["Source", "Through all heads"], [[name, f"{effect:+.3f}"] for name, effect in _ends(sources)]),
        Table(["Node", "Source", "Effect"], parts, left=2),
    ]


def _answer(explanation: "Explanation") -> Summary:
    rows = []
    for prediction in explanation.answer:
        source, effect = (_sources(explanation, prediction) or [("", 0.0)])[0]
        head = next((node for node in prediction.by_node if "H" in node), "")
        numbers = f"{effect:+.2f}", f"{prediction.logit:+.2f}", f"{prediction.probability:.0%}"
        rows.append([repr(prediction.token), head, source, *numbers])
    header = ["Token", "Largest head", "Largest source", "Gave", "Logit", "Probability"]
    return [
        f"The answer is {''.join(each.token for each in explanation.answer)!r}.",
        Table(header, rows, left=3),
    ]


def _score(explanation: "Explanation", score: "Score") -> Summary:
    stack = score.head.rpartition(".")[0]
    written = explanation.decoder_tokens or []
    query = (written if stack in ("dec", "cross") else explanation.tokens)[score.query]
    key = (written if stack == "dec" else explanation.tokens)[score.key]
    summary: Summary = [
        f"{score.head} gives {score.attention:.1%} of its attention at {_at(query, score.query)} to "
        f"{_at(key, score.key)}. The score is {score.score:+.2f}, and each side adds up to it.",
        _writers(score.query_parts, score.key_parts, "Effect"),
    ]
    if score.query_contrast and score.key_contrast:
        summary += [
            f"Only differences between scores count. Against the mean of the other keys it is {score.contrast:+.2f}:",
            _writers(score.query_contrast, score.key_contrast, "Contrast"),
        ]
    return summary


def _writers(query: Sequence["Part"], key: Sequence["Part"], measure: str) -> Table:
    sides = ([[part.node, f"{part.effect:+.3f}"] for part in _ends(parts)] for parts in (query, key))
    rows = [[*left, *right] for left, right in zip_longest(*sides, fillvalue=["", ""])]
    return Table(["Wrote the query", measure, "Wrote the key", measure], rows)


def _sources(explanation: "Explanation", prediction: "Prediction") -> list[tuple[str, float]]:
    """Each token with what it gave, the largest first."""
    named = [(_at(explanation.tokens[at], at), effect) for at, effect in enumerate(prediction.by_source())]
    if written := explanation.decoder_tokens:
        from_decoder = enumerate(prediction.by_source(decoder=True))
        named += [(f"decoder's {_at(written[at], at)}", effect) for at, effect in from_decoder]
    return sorted((source for source in named if source[1]), key=lambda source: -source[1])


def _ends(rows: Sequence[Row]) -> Sequence[Row]:
    """Of rows in falling order, the first few and the last few."""
    return rows if len(rows) <= _RAISING + _LOWERING else [*rows[:_RAISING], *rows[-_LOWERING:]]


def _at(token: str | None, position: int | None) -> str:
    return "" if token is None else f"{token!r} ({position})"
