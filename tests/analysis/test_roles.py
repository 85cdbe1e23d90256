import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

import manyheads
from manyheads.analysis.inspection import Measurements
from manyheads.analysis.roles.alignment import alignment_role
from manyheads.analysis.roles.evidence import RoleContext
from manyheads.analysis.roles.inactive import idle_role
from manyheads.analysis.roles.registry import ROLES
from manyheads.analysis.roles.repeats import RepeatProbes, repeat_roles
from manyheads.analysis.shown import prepare_texts
from manyheads.data.tokenizing import Tokenizing
from manyheads.heads import HeadId
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model
from manyheads.models.batch import Example
from manyheads.models.discovery import find_layers
from manyheads.models.model import HookedModel
from manyheads.models.windows import set_keeps
from manyheads.plan import Keep

from support.hand_built import hand_built
from support.tiny import SETTINGS, VOCABULARY, prose, tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def census():
    return manyheads.inspect(hand_built(), tokenizer=tiny_tokenizer(), tokens=512, context=64)


def test_hand_built_heads_get_their_known_scores(census):
    assert census["L0H0"].scores["previous_token"] == pytest.approx(1, abs=1e-3)
    # It matches its own position as well as the earlier copy.
    assert census["L0H1"].scores["duplicate_token"] == pytest.approx(0.5, abs=0.03)
    assert census["L0H2"].scores["fixed_offset"] == pytest.approx(1, abs=1e-3)
    assert census["L0H3"].scores["sink"] == pytest.approx(1, abs=1e-3)
    assert census["L1H0"].scores["induction"] == pytest.approx(1, abs=0.02)
    assert census["L0H0"].scores["distance"] == pytest.approx(63 / 64, abs=1e-3)
    assert census["L0H3"].scores["distance"] == pytest.approx(63 / 2, abs=1e-2)


def test_hand_built_heads_get_their_roles_and_no_others_do(census):
    assert census.with_role("previous_token") == ["L0H0"]
    assert census.with_role("duplicate_token") == ["L0H1"]
    assert census.with_role("induction") == ["L1H0"]
    assert census.with_role("fixed_offset")[0] == "L0H2"
    assert census.with_role("sink") == ["L0H3"]
    assert set(census.with_role("idle")) == {"L0H3", "L1H1", "L1H2", "L1H3"}


def test_the_hand_built_induction_head_retrieves_and_reach_is_each_heads_own(census):
    assert census.with_role("retrieval") == ["L1H0"]
    reach = {head.id: head.scores["reach"] for head in census.heads}
    # A window counts the token itself, and the first few tokens are always kept.
    assert (reach["L0H0"], reach["L0H2"], reach["L0H3"]) == (2, 4, 1)
    assert 80 < reach["L1H0"] <= 160
    # An even head at position 155 or so can lose a tenth of what it sees.
    assert reach["L1H3"] == pytest.approx(0.9 * 156 - 4, abs=4)


def test_only_the_head_that_retrieves_has_a_far_past_of_any_worth(census):
    worth = {head.id: head.scores["far_past"] for head in census.heads}
    # The even heads reach as far back, and write nothing.
    assert worth.pop("L1H0") > 100 * max(worth.values()) >= 0


def test_a_quiet_head_is_not_idle_if_its_far_past_is_worth_much():
    *_, busy, quiet, needed = heads = [HeadId("", 0, number) for number in range(8)]
    nothing = dict.fromkeys(heads, 0.0)
    statistics = {"output_size": nothing, "far_past": nothing | {needed: 1.0}}
    measured = Measurements(statistics=statistics, importance=nothing | {busy: 1.0})
    found = idle_role(RoleContext(None, 0, measured=measured))["idle"]
    assert found[quiet].earned and not found[needed].earned and "far past" in found[needed].withheld


def test_a_windowed_head_is_measured_within_its_own_window():
    model = hand_built()
    set_keeps(find_layers(model)[1], [Keep(8), Keep(), Keep(8), Keep()])
    census = manyheads.inspect(model, tokenizer=tiny_tokenizer(), tokens=64)
    # Of the 50 tokens that it seeks, its window leaves it the two that are among the first four.
    assert census["L1H0"].scores["induction"] == pytest.approx(2 / 50, abs=1e-3)
    assert census["L1H2"].scores["reach"] <= 8 < census["L1H3"].scores["reach"]
    for even in (census["L1H2"], census["L1H3"]):
        for role in ("previous_token", "induction", "sink", "rare_token"):
            assert role not in even.roles
        for role in ("previous_token", "induction", "sink"):
            assert even.scores[role] == pytest.approx(even.chance[role], abs=1e-6)
    assert census["L1H2"].chance["previous_token"] > 2 * census["L1H3"].chance["previous_token"]


def test_a_head_that_passes_a_threshold_has_the_label_or_a_reason(census):
    for head in census.heads:
        passed = {
            role
            for role, threshold in head.thresholds.items()
            if (head.scores[role] <= threshold if ROLES[role].low else head.scores[role] >= threshold)
        }
        assert passed - set(head.roles) == set(head.withheld)
    assert "duplicate token" in census["L0H1"].withheld["idle"]


def test_an_even_head_scores_exactly_chance(census):
    head = census["L1H3"]
    for role in ("previous_token", "duplicate_token", "induction", "sink"):
        assert head.scores[role] == pytest.approx(head.chance[role], abs=1e-6)
    assert head.chance["induction"] == pytest.approx(sum(1 / keys for keys in range(52, 102)) / 50)
    assert head.scores["entropy"] == pytest.approx(sum(map(math.log, range(1, 65))) / 64, abs=1e-5)
    assert head.scores["confidence"] == pytest.approx(sum(1 / keys for keys in range(1, 65)) / 64, abs=1e-6)


def test_a_head_built_to_seek_late_vocabulary_is_a_rare_token_head():
    model, tokenizer = tiny_model("bert", num_hidden_layers=1), tiny_tokenizer("bert")
    ids = tokenizer(prose()[0])["input_ids"][:100]
    order = sorted(set(ids) - {0, 2}, key=lambda token: (-ids.count(token), token))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("LayerNorm.weight" in name)
        embeddings = model.bert.embeddings.word_embeddings.weight
        embeddings[:, 2], embeddings[:, 3] = 1, -1
        embeddings[order, 0] = torch.linspace(0.01, 1, len(order))
        embeddings[:, 1] = -embeddings[:, 0]
        attention = find_layers(model)[0].attention
        attention.query.bias[0], attention.key.weight[0, 0] = 100, 1
    census = manyheads.inspect(model, tokenizer=tokenizer, data=[tokenizer.decode(ids[1:])])
    assert census["L0H0"].scores["rare_token"] == 1
    assert census.with_role("rare_token") == ["L0H0"]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_a_randomly_initialised_model_has_no_specialists(family, seed):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **SETTINGS[family], vocab_size=VOCABULARY)
    model = (AutoModelForMaskedLM if family == "bert" else AutoModelForCausalLM).from_config(config)
    census = manyheads.inspect(model, tokenizer=tiny_tokenizer(family))
    assert {role for head in census.heads for role in head.roles} <= {"sink", "idle"}


def test_a_role_that_cannot_apply_is_absent():
    census = manyheads.inspect(tiny_model("t5"), tokenizer=tiny_tokenizer("t5"), tokens=128)
    assert "next_token" in census["enc.L0H0"].scores
    assert "next_token" not in census["dec.L0H0"].scores
    assert not {"previous_token", "induction", "distance"} & set(census["cross.L0H0"].scores)
    assert {"sink", "rare_token", "entropy"} <= set(census["cross.L0H0"].scores)


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5"])
def test_padding_changes_no_score(family, monkeypatch):
    def measure():
        texts = [line[:length] for line, length in zip(prose(), (40, 200, 90), strict=False)]
        return manyheads.inspect(
            tiny_model(family, pad_token_id=None if family == "gpt2" else 1),
            tokenizer=tiny_tokenizer(family),
            data=texts,
            rank="ablation",  # fisher draws its labels batch by batch
        ).heads

    padded = measure()
    batches = HookedModel.batches
    monkeypatch.setattr(HookedModel, "batches", lambda self, examples, _=0: batches(self, examples, 1))
    for together, alone in zip(padded, measure(), strict=True):
        assert together.scores == pytest.approx(alone.scores, abs=1e-4)
        assert together.scores["ablation"] == pytest.approx(alone.scores["ablation"], rel=1e-2)


@pytest.mark.hub
def test_gpt2_scores_equal_transformer_lens(test_data):
    reference = json.loads((test_data / "reference/gpt2.json").read_text())["roles"]
    with open_model("openai-community/gpt2", None, LoadOptions()) as hooked:
        findings = repeat_roles(hooked, RepeatProbes([Example(row) for row in reference["tokens"]], 1, 50))
    for role, grid in reference["scores"].items():
        scores = [findings[role][head].score for head in hooked.heads]
        assert scores == pytest.approx([score for row in grid for score in row], abs=1e-3)


@pytest.mark.hub
def test_t5s_alignment_heads_follow_a_translation_that_moves_the_verb():
    source = "translate English to German: The old man has bought a red house in Berlin."
    target = "Der alte Mann hat in Berlin ein rotes Haus gekauft."
    pairs = {" alte": " old", " Mann": " man", " Berlin": " Berlin", " Haus": " house", " gekauft": " bought"}
    with open_model("google-t5/t5-small", None, LoadOptions("cpu")) as hooked:
        tokenizing = Tokenizing(hooked)
        found = alignment_role(RoleContext(tokenizing, seed=0))["alignment"]
        [shown] = prepare_texts(tokenizing, [source], [target])
        ids = {"input_ids": shown.example.ids, "decoder_input_ids": shown.example.decoder_ids}
        hooked.model.set_attn_implementation("eager")
        output = hooked.model(
            **{name: torch.tensor([row]) for name, row in ids.items()}, output_attentions=True
        )
    rows = [shown.predicted_tokens.index(word) for word in pairs]
    columns = [shown.tokens.index(word) for word in pairs.values()]
    on_the_right_word = {
        head: output.cross_attentions[head.layer][0, head.head, rows, columns].mean() for head in found
    }
    labelled = [weight for head, weight in on_the_right_word.items() if found[head].earned]
    others = [weight for head, weight in on_the_right_word.items() if not found[head].earned]
    assert max(labelled) > max(others) and len(labelled) < len(others) / 2
    assert torch.tensor(labelled).mean() > 4 * torch.tensor(others).mean()
