from contextlib import nullcontext
from importlib.resources import files

import pytest

from manyheads.data.corpus import DataOptions, read_corpus
from manyheads.data.probes.facts import facts
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.calibration.additions import RecallExample
from manyheads.edit.calibration.batches import calibrate
from manyheads.edit.calibration.own_text import own_text
from manyheads.edit.fit.distillation import _needle_answers
from manyheads.edit.journal import Journal
from manyheads.evaluation.task import Task

from support.fit import SMALL_FIT
from support.tiny import tiny_hooked


def test_a_quarter_of_the_sampled_text_goes_on_from_the_users():
    with tiny_hooked("llama") as hooked:
        texts = read_corpus(hooked, DataOptions(), tokens=512, context=64).examples
        written = own_text(Tokenizing(hooked), texts, 512, 64, 0, SMALL_FIT)
        openings = {tuple(example.ids[:9]) for example in texts}
        assert [tuple(row[:9]) in openings for row in written] == [True] * 2 + [False] * 6
        assert not {tuple(row) for row in written} & {tuple(example.ids) for example in texts}


@pytest.mark.parametrize(("family", "last_position"), [("gpt2", 63), ("roberta", 57), ("llama", 159)])
def test_a_fit_sees_positions_past_its_short_passages_and_jumps_only_under_rope(family, last_position):
    with tiny_hooked(family) as hooked:
        corpus = read_corpus(hooked, DataOptions(), tokens=4096, context=16)
        batches = calibrate(Task(hooked), corpus, 0, 0, SMALL_FIT, Journal(), nullcontext).fitting
        examples = [example for batch in batches for example in batch.examples]
        seen = {place for example in examples for place in example.positions or range(len(example))}
        assert seen == set(range(last_position + 1))
        assert any(example.positions for example in examples) == (family == "llama")


@pytest.mark.parametrize(("family", "has_bos"), [("gpt2", False), ("llama", True)])
def test_without_a_bos_a_fit_sees_many_first_tokens_but_takes_no_statistics_on_them(family, has_bos):
    with tiny_hooked(family) as hooked:
        corpus = read_corpus(hooked, DataOptions(), tokens=4096, context=128)
        calibration = calibrate(Task(hooked), corpus, 0, 0, SMALL_FIT, Journal(), nullcontext)
        firsts = {example.ids[0] for batch in calibration.fitting for example in batch.examples}
        marks = [token for token in firsts if not hooked.tokenizer.decode([token]).strip().isalnum()]
        assert len(firsts) == 1 if has_bos else len(marks) > len(corpus.examples)
        sample = calibration.sample(hooked, 10**6, 512, long=False)
        assert min(len(example) for batch in sample for example in batch.examples) > 3


def test_a_fit_is_asked_for_needles_that_were_stated_earlier():
    with tiny_hooked("gpt2") as hooked:
        corpus = read_corpus(hooked, DataOptions(), tokens=2048, context=64)
        batches = calibrate(Task(hooked), corpus, 0, 0, SMALL_FIT, Journal(), nullcontext).fitting
        recalling = [
            batch for batch in batches if any(isinstance(each, RecallExample) for each in batch.examples)
        ]
        assert recalling
        for batch in recalling:
            rows, answers = _needle_answers(batch)
            assert rows
            assert Task(hooked).labels(batch)[rows].tolist() == answers
            for example in batch.examples:
                for position in getattr(example, "answers", ()):
                    assert example.ids[position + 1] in example.ids[:position]


def test_no_opening_holds_a_fact_that_the_report_scores():
    folder = files("manyheads.edit.calibration")
    openings = "".join(
        folder.joinpath(name).read_text(encoding="utf-8") for name in ("openings.txt", "lists.txt")
    )
    scored = [fact.prompt + fact.answer for fact in facts("scoring")]
    assert [fact for fact in scored if fact in openings] == []
