"""The summary of `examples`: each passage, with its query and key marked."""

from collections.abc import Mapping
from typing import Any

from manyheads.report.escaping import visible
from manyheads.report.summaries.blocks import Summary

_KEPT = 45  # characters at each end of a long stretch between the query and the key


def examples_summary(result: Mapping[str, Any]) -> Summary:
    summary: Summary = [
        "«Query» is the token that looks, and [key] the one that it looks at most, first tokens and separators aside. "
        "The effect is the rise in the loss there, in nats, when the head is replaced by its mean."
    ]
    for number, example in enumerate(result["examples"], 1):
        facts = [f"effect {example['effect']:+.3g}", f"attention {example['attention']:.2f}"]
        if example["answer"] is not None:
            facts.append(f"answer {example['answer']!r}")
        for verb in ("promotes", "suppresses"):
            if example[verb]:
                facts.append(f"{verb} {' '.join(map(repr, example[verb]))}")
        summary.append(f"{number}. {_marked(example)}\n   {', '.join(facts)}")
    return [*summary, *result["notes"]]


def short_label(example: Mapping[str, Any]) -> str:
    return visible(f"{example['query']!r} → {example['key']!r}")


def _marked(example: Mapping[str, Any]) -> str:
    text = example["text"]
    query = _bracketed(example["query"], "«", "»")
    key = _bracketed(example["key"], "[", "]")
    (first, first_token), (last, last_token) = sorted(
        [(example["query_span"], query), (example["key_span"], key)]
    )
    if first == last:
        middle = _bracketed(key, "«", "»")
    else:
        between = text[first[1] : last[0]]
        if len(between) > 2 * _KEPT + 3:
            between = f"{between[:_KEPT]} … {between[-_KEPT:]}"
        middle = first_token + between + last_token
    return (text[: first[0]] + middle + text[last[1] :]).strip().replace("\n", "↵")


def _bracketed(token: str, opening: str, closing: str) -> str:
    """A word's leading space stays outside the marks."""
    if token.startswith(" ") and token.strip():
        return f" {opening}{token[1:]}{closing}"
    return f"{opening}{token}{closing}"
