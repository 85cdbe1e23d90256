"""The simulated windows and their estimated effects, against explicit masks and the real windowed model."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from manyheads.data.probes.recall import recall_documents
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.windowing.banded import in_bfloat16, windowed_attention
from manyheads.edit.windowing.effects import measure_effects
from manyheads.edit.windowing.options import Options, install
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.edit.working_copy import working_copy
from manyheads.loading.checkpoint import LoadOptions
from manyheads.models.batch import Example
from manyheads.models.hooks.attention import Scoring
from manyheads.models.hooks.own_attention import AttentionInputs

from support.tiny import DECODERS, prose, tiny_model, tiny_tokenizer

SETTINGS = WindowSettings()
CONTEXT = 160


@given(
    queries=st.integers(1, 150),
    earlier=st.integers(0, 100),
    windows=st.lists(st.sampled_from([None, 1, 5, 70, 400]), min_size=3, max_size=3),
    own_window=st.sampled_from([None, 3, 40]),
    softcap=st.sampled_from([None, 2.0]),
)
def test_banded_attention_equals_attention_under_a_mask(queries, earlier, windows, own_window, softcap):
    tokens = earlier + queries
    query, key, value = torch.randn(3, 1, 3, tokens, 4, generator=torch.Generator().manual_seed(0))
    query = query[:, :, earlier:]
    distance = torch.arange(earlier, tokens)[:, None] - torch.arange(tokens)
    own_mask = (distance >= 0) & (distance < (own_window or tokens))
    seen = torch.stack([(distance < (window or tokens)) | (torch.arange(tokens) < 4) for window in windows])
    scores = query @ key.mT * 0.7
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    expected = scores.masked_fill(~(seen & own_mask), -torch.inf).softmax(-1) @ value

    # A sliding layer's cache has dropped the keys that no new token can see.
    first = max(0, earlier - own_window + 1) if own_window else 0
    scoring = Scoring(0.7, own_mask[None, None, :, first:], softcap=softcap)
    inputs = AttentionInputs(query, key[:, :, first:], value[:, :, first:], scoring)
    assert_close(windowed_attention(inputs, windows, tokens, has_own_window=bool(own_window)), expected)


def test_rounding_survives_a_large_constant_in_the_keys():
    query, key, value = torch.randn(3, 1, 2, 50, 8, generator=torch.Generator().manual_seed(0))
    inputs = AttentionInputs(query, key + 300, value, Scoring(0.3, causal=True))
    exact = windowed_attention(inputs, [None, 6], 50, has_own_window=False)
    rounded = windowed_attention(in_bfloat16(inputs), [None, 6], 50, has_own_window=False)
    assert_close(rounded.float(), exact, atol=0.03, rtol=0)


def opened(model, family):
    return working_copy(
        model, tiny_tokenizer(family), LoadOptions(), "window", inplace=False, needs_text=True
    )


def document_for(hooked, items=1):
    tokenizing = Tokenizing(hooked)
    text = [Example(tokenizing.token_ids(" ".join(prose()[:6])))]
    [document] = recall_documents(
        tokenizing, text, 1, CONTEXT, purpose="fitting", seed=0, needles=items, quotes=items
    )
    return document


def real_log_probability(hooked, document, options, choice):
    """Of all the answers, from the model with its real windows."""
    install(options.chosen(choice))
    ids = torch.tensor(document.ids)
    logits = hooked.model(ids[None]).logits[0].double().log_softmax(-1)
    install(options.chosen(options.unchanged()))
    asked = [position for answer in document.needles + document.quotes for position in answer.positions]
    return sum(logits[position - 1, ids[position]] for position in asked).item()


@pytest.mark.parametrize("family", DECODERS)
def test_the_simulated_windows_are_the_real_ones(family):
    model = tiny_model(family)
    if getattr(model.config, "sliding_window", None):
        model = tiny_model(family, sliding_window=50)
    with opened(model, family) as working:
        hooked = working.hooked
        document = document_for(hooked)
        options = Options.of(hooked.live_layers, CONTEXT, SETTINGS.ladder)
        choice = torch.arange(len(options.shares)) % 4
        effects = measure_effects(hooked, document, options, choice, SETTINGS, rounded=False)
        log_odds = effects.log_odds + effects.on_answers[:, torch.arange(len(choice)), choice].sum(1)
        simulated = torch.nn.functional.logsigmoid(log_odds).sum().item()
        assert simulated == pytest.approx(real_log_probability(hooked, document, options, choice), abs=2e-3)
        assert effects.is_needle.sum() == 1


def test_effects_predict_what_a_window_really_changes():
    model = tiny_model("llama")
    with torch.no_grad():
        model.model.layers[-1].self_attn.o_proj.weight.mul_(0.005)  # so that the first order is nearly all
    with opened(model, "llama") as working:
        hooked = working.hooked
        document = document_for(hooked)
        options = Options.of(hooked.live_layers, CONTEXT, SETTINGS.ladder)
        whole = options.unchanged()
        effects = measure_effects(hooked, document, options, whole, SETTINGS, rounded=False)
        intact = real_log_probability(hooked, document, options, whole)
        for kv_head, option in ((2, 0), (3, 0), (3, 1)):
            choice = whole.clone()
            choice[kv_head] = option
            change = real_log_probability(hooked, document, options, choice) - intact
            assert abs(change) > 0.001
            # A random model's answers are so unlikely that their log-odds are their log-probabilities.
            assert effects.on_answers[:, kv_head, option].sum().item() == pytest.approx(change, rel=0.15)


def test_a_document_with_no_room_for_questions_still_measures_text():
    with opened(tiny_model("gpt2"), "gpt2") as working:
        hooked = working.hooked
        document = document_for(hooked, items=0)
        options = Options.of(hooked.live_layers, CONTEXT, SETTINGS.ladder)
        effects = measure_effects(hooked, document, options, options.unchanged(), SETTINGS, rounded=False)
        assert len(effects.on_answers) == 0
        assert effects.on_text[..., 0].abs().sum() > 0
