import math
import random
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from manyheads.data.probes.facts import facts
from manyheads.data.probes.needles import needles
from manyheads.data.probes.recall import recall_documents
from manyheads.data.tokenizing import Tokenizing
from manyheads.evaluation.abilities.ability import margin
from manyheads.evaluation.abilities.items import ReportSize, make_items
from manyheads.evaluation.abilities.predictions import Predictions
from manyheads.evaluation.abilities.registry import ABILITIES
from manyheads.evaluation.abilities.scores import (
    Scores,
    ability_notes,
    ability_warnings,
    collapsed,
    score_abilities,
)
from manyheads.evaluation.profile import profile
from manyheads.evaluation.quality import Quality
from manyheads.models.batch import UNSCORED, Example
from manyheads.report.profiles import profile_rows

from support.tiny import prose, tiny_hooked


@pytest.fixture(scope="module")
def hooked():
    with tiny_hooked("llama", max_position_embeddings=1024) as opened:
        yield opened


@pytest.fixture(scope="module")
def text(hooked):
    return [Example(Tokenizing(hooked).token_ids("".join(prose())))]


@pytest.fixture(scope="module")
def items(hooked, text):
    return make_items(hooked, text, ReportSize(4096, 128, 0))


def scores_of(**items):
    return Scores(items, [], {"long": 2048, "short": 256})


@given(length=st.integers(2, 900), filler=st.integers(0, 900), seed=st.integers(0, 9))
def test_every_answer_repeats_its_source_in_a_document_of_any_length(hooked, text, length, filler, seed):
    given_text = [Example(text[0].ids[:filler])]
    [document] = recall_documents(Tokenizing(hooked), given_text, 1, length, purpose="fitting", seed=seed)
    assert len(document.ids) == length
    for answer in [*document.needles, *document.quotes]:
        assert [document.ids[at] for at in answer.positions] == [document.ids[at] for at in answer.source]
        assert answer.source.stop <= document.questions_start < answer.positions.start


def test_the_reports_needles_are_of_kinds_that_no_fit_sees():
    def forms(value):
        return re.sub("[0-9]+", "9", re.sub("[a-z]+", "a", re.sub("[A-Z]+", "A", value)))

    fitting, validation, scoring = (
        list(needles(purpose, random.Random(0))) for purpose in ("fitting", "validation", "scoring")
    )
    assert not {forms(needle.value) for needle in fitting} & {forms(needle.value) for needle in scoring}
    cues = [needle.cue for needle in (*fitting, *validation, *scoring)]
    assert len(set(cues)) == len(cues)
    assert len(set(facts("scoring"))) == len(facts("scoring")) > 200
    assert not set(facts("validation")) & set(facts("scoring"))


def test_a_long_context_gets_hundreds_of_needles(hooked, text):
    for purpose in ("fitting", "scoring"):
        [document] = recall_documents(
            Tokenizing(hooked), text, 1, 32768, purpose=purpose, seed=0, needles=256
        )
        assert len(document.needles) == 256


def test_needles_lie_at_every_depth(hooked, text):
    [document] = recall_documents(Tokenizing(hooked), text, 1, 2048, purpose="scoring", seed=0)
    assert {4 * needle.source.start // document.questions_start for needle in document.needles} == {
        0,
        1,
        2,
        3,
    }


def test_reading_through_the_cache_gives_what_one_pass_gives(hooked, items):
    [found] = Predictions(hooked, items).documents("long")
    ids = torch.tensor(found.document.ids)
    logits = hooked.model(ids[None]).logits[0, :-1]
    asked = range(found.document.questions_start + 1, len(ids))
    assert found.right == {at: bool(logits[at - 1].argmax() == ids[at]) for at in asked}
    losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
    late = [at - 1 for stretch in found.document.filler for at in stretch][-len(found.late_losses) :]
    assert len(late) > 8
    assert found.late_losses == pytest.approx(losses[late].tolist(), abs=1e-4)


def test_a_fact_counts_only_when_its_whole_answer_is_right(hooked):
    def completed(prompt, *, spoiled):
        written = hooked.model.generate(torch.tensor([prompt]), max_new_tokens=2, do_sample=False)[0].tolist()
        targets = [UNSCORED] * (len(prompt) - 1) + [written[-2], written[-1] + spoiled]
        return Example(written[:-1], targets=targets)

    examples = [completed([9, 8, 7, 6], spoiled=0), completed([5], spoiled=1), completed([30, 40], spoiled=0)]
    assert Predictions(hooked, None).completes(examples) == [True, False, True]


def test_a_model_that_looks_things_up_scores_full_marks_until_it_loses_sight_of_them(hooked, items):
    """The logits are replaced by a lookup of the last tokens in all that was read, or in its recent part."""

    def scores_with_sight(sight):
        seen = []

        def look_up(_, arguments, keywords, output):
            fed = keywords["input_ids"][0].tolist()
            seen[:] = [*seen, *fed] if keywords.get(hooked.cache_argument) is not None else fed
            for row in range(output.logits.shape[1]):
                end = len(seen) - output.logits.shape[1] + row + 1
                starts = range(max(0, end - sight), end - 1)
                shared = {at: common_ending(seen[: at + 1], seen[:end]) for at in starts}
                if shared:
                    output.logits[0, row, seen[max(shared, key=shared.get) + 1]] = 100

        with hooked.model.register_forward_hook(look_up, with_kwargs=True):
            return score_abilities(
                hooked, replace(items, documents={"long": items.documents["long"]}, facts=[], sample_tokens=0)
            )

    def common_ending(one, other):
        return next((back for back in range(1, len(one)) if one[-back] != other[-back]), len(one))

    whole, short_sighted = scores_with_sight(10_000), scores_with_sight(16)
    assert set(whole.items["needles"]) == set(whole.items["quoting"]) == {1}
    assert collapsed(whole, short_sighted) == ["needles", "quoting"]


def test_the_error_is_students():
    values = [0.2, 0.9, 0.4, 0.7, 0.65]
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert margin(values) == pytest.approx((high - low) / 2, rel=0.01)


def test_the_error_of_a_share_reaches_no_further_than_every_share():
    [quoting] = [ability for ability in ABILITIES if ability.key == "quoting"]
    assert quoting.error([0.57, 0.91]) == pytest.approx(0.74)


def test_two_passages_that_tie_have_no_known_error():
    [quoting] = [ability for ability in ABILITIES if ability.key == "quoting"]
    assert quoting.error([0.93, 0.93]) is None
    assert not quoting.fell([1, 1], [0.93, 0.93])
    assert quoting.fell([1, 1], [0, 0])
    assert quoting.change_error([0.93, 0.93], [0.93, 0.93]) == 0


def test_only_a_fall_beyond_the_error_is_warned_of():
    before = scores_of(needles=[1] * 30 + [0] * 10, facts=[1] * 200)
    by_chance = scores_of(needles=[0] * 3 + [1] * 29 + [0] * 8, facts=[1] * 199 + [0])
    assert ability_warnings(before, by_chance) == ability_warnings(by_chance, before) == []
    worse = scores_of(needles=[1] * 12 + [0] * 28, facts=[1] * 180 + [0] * 20)
    lost_needles, lost_facts = ability_warnings(before, worse)
    assert lost_needles.startswith("Needles at 2,048 tokens went from 75% to 30%")
    assert lost_facts.startswith("Facts went from 100% to 90%")
    assert collapsed(before, worse) == ["needles"]


def test_a_model_too_weak_to_begin_with_gets_a_note_and_no_warning():
    before, after = scores_of(facts=[1] * 20 + [0] * 180), scores_of(facts=[0] * 200)
    assert ability_warnings(before, after) == collapsed(before, after) == []
    [note] = ability_notes(before)
    assert "too weak" in note
    assert "facts" in note


def test_a_doubled_perplexity_in_long_text_is_a_collapse():
    before = scores_of(long_perplexity=[3.0, 3.2])
    assert collapsed(before, scores_of(long_perplexity=[3.2, 3.4])) == []
    assert collapsed(before, scores_of(long_perplexity=[3.0 + math.log(3), 4.0])) == ["long_perplexity"]


def test_a_profile_and_its_rows_hold_every_ability_of_the_registry(hooked, items):
    scores = score_abilities(hooked, items)
    figures = vars(profile(hooked, Quality(), scores, scores))
    titles = [row[0] for row in profile_rows([figures])]
    assert figures["contexts"] == {"long": 512, "short": 128}
    for ability in ABILITIES:
        if ability.context == "tasks":
            continue
        assert figures[ability.key] is not None
        assert ability.label(figures["contexts"]) in titles
    assert figures["change_errors"]["needles"] == 0


def test_samples_are_the_models_greedy_text_through_its_chat_template(items):
    with tiny_hooked("llama") as chatty:
        chatty.tokenizer.chat_template = (
            "<s>{{ messages[0].content }}{% if add_generation_prompt %} A:{% endif %}"
        )
        for sample in score_abilities(chatty, replace(items, documents={}, facts=[])).samples:
            ids = chatty.tokenizer(f"{sample['prompt']} A:", return_tensors="pt").input_ids
            written = chatty.model.generate(ids, max_new_tokens=items.sample_tokens, do_sample=False)
            assert sample["text"] == chatty.tokenizer.decode(written[0, ids.shape[1] :]).removesuffix("</s>")


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_profile_counts_the_cache_that_the_model_keeps(text, family):
    """The first layer of this Gemma 3 has a sliding window of its own."""
    with tiny_hooked(family) as opened:
        scores = score_abilities(opened, make_items(opened, text, ReportSize(128, 128, 0, 128)))
        figures = profile(opened, Quality(), scores)
    tokens = 128 + 5 if family == "gemma3_text" else 2 * 128
    assert figures.cache_bytes == tokens * 2 * 2 * 8 * 4  # KV heads, a key and a value, d_head, bytes
    assert figures.cache_bytes_per_token == round(figures.cache_bytes / 128)


def test_a_lone_passage_that_is_lost_is_a_collapse():
    assert collapsed(scores_of(quoting=[0.9]), scores_of(quoting=[0.1])) == ["quoting"]
