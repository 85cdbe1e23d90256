"""Prompts for two published tasks, as rows for `manyheads trace`. The templates and word lists are model-written.

python -m benchmarks.tasks ioi 128 > ioi.jsonl
"""

import json
import sys
from random import Random

_words = str.split

NAMES = _words(
    "John Mary Tom James Dan Martin Amy Joseph Jim Peter Paul Anna Sarah Michael David Laura Kevin Lisa Mark "
    "Emily Robert Susan Brian Rachel Eric Alice Steve Kate Adam Jane"
)
PLACES = _words("store garden restaurant school hospital office house station")
THINGS = _words("ring kiss bone basketball computer necklace drink snack")
TEMPLATES = (
    "When {a} and {b} went to the {place}, {s} gave a {thing} to",
    "Then, {a} and {b} had a lot of fun at the {place}. {s} gave a {thing} to",
    "After {a} and {b} got to the {place}, {s} handed a {thing} to",
    "While {a} and {b} were working at the {place}, {s} gave a {thing} to",
)
EVENTS = _words("war siege voyage strike reign famine trial expedition dispute alliance campaign journey")

# Wang et al. 2022, and Hanna et al. 2023.
IOI_HEADS = _words(
    "9.9 9.6 10.0 10.7 11.10 7.3 7.9 8.6 8.10 5.5 5.8 5.9 6.9 0.1 0.10 3.0 2.2 4.11 9.0 9.7 10.1 10.2 10.6 "
    "10.10 11.2 11.9"
)
GREATER_THAN_HEADS = _words("5.5 6.1 6.9 7.10 8.11 9.1")


def ioi(count: int, seed: int = 0) -> list[dict]:
    """Indirect objects. The corrupted prompt has a third name for the subject's second mention."""
    rng = Random(seed)
    rows = []
    for _ in range(count):
        subject, receiver, third = rng.sample(NAMES, 3)
        a, b = rng.sample([subject, receiver], 2)
        template = rng.choice(TEMPLATES)
        words = {"a": a, "b": b, "place": rng.choice(PLACES), "thing": rng.choice(THINGS)}
        prompt, corrupt = (template.format(s=name, **words) for name in (subject, third))
        rows.append({"prompt": prompt, "corrupt": corrupt, "answer": f" {receiver}", "wrong": f" {subject}"})
    return rows


def greater_than(count: int, seed: int = 0) -> list[dict]:
    """A span of years must end after it began. The corrupted prompt begins in a year that ends in 01."""
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained("openai-community/gpt2").tokenize
    rng = Random(seed)
    rows = []
    while len(rows) < count:
        event, century, year = rng.choice(EVENTS), rng.randint(11, 17), rng.randint(2, 98)
        # As in the paper, only years that GPT-2 reads as a century and two more digits.
        if any(tokenize(f" {century}{end:02}")[1:] != [f"{end:02}"] for end in (year, 1)):
            continue
        prompt, corrupt = (
            f"The {event} lasted from the year {century}{end:02} to the year {century}" for end in (year, 1)
        )
        ends = [f"{end:02}" for end in range(100)]
        rows.append(
            {"prompt": prompt, "corrupt": corrupt, "answer": ends[year + 1 :], "wrong": ends[: year + 1]}
        )
    return rows


TASKS = {"ioi": ioi, "greater-than": greater_than}
PUBLISHED_HEADS = {"ioi": IOI_HEADS, "greater-than": GREATER_THAN_HEADS}

if __name__ == "__main__":
    for row in TASKS[sys.argv[1]](int(sys.argv[2])):
        print(json.dumps(row))
