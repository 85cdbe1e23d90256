"""The budget, and the choice of windows from effects that are made up."""

from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.edit.windowing.allocation import allocate
from manyheads.edit.windowing.effects import Effects
from manyheads.edit.windowing.options import Options
from manyheads.edit.windowing.search import smallest_acceptable
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.models.layers import Layer

SETTINGS = WindowSettings()
WHOLE = 3


def options_for(kv_heads, context=2048):
    attention = SimpleNamespace()
    heads = tuple(range(kv_heads))
    layer = Layer("", 0, None, None, attention, None, heads, heads, 64, True)
    return Options.of([layer], context, SETTINGS.ladder)


def effects_of(on_text, on_answers, log_odds):
    """The changes are given for the three windows. The whole context changes nothing."""
    on_text, on_answers = (torch.nn.functional.pad(part, (0, 1)) for part in (on_text, on_answers))
    return Effects(on_text, on_answers, log_odds, torch.ones(len(log_odds), dtype=torch.bool))


@settings(max_examples=15)
@given(seed=st.integers(0, 99), share=st.floats(0.04, 0.99), context=st.sampled_from([256, 1024, 2048]))
def test_the_budget_holds_at_the_context_and_nearly_so_for_a_prompt(seed, share, context):
    generator = torch.Generator().manual_seed(seed)
    on_text, on_answers = torch.randn(2, 6, 12, 3, generator=generator)
    options = options_for(12, context)
    choice = allocate(effects_of(on_text, on_answers, torch.zeros(6)), options, share, SETTINGS)
    [windows] = options.chosen(choice).values()
    for tokens, limit in ((context, share), (context - min(256, context // 4), share + 0.03)):
        held = sum(tokens if window is None else min(tokens, 4 + window) for window in windows)
        assert held / (12 * tokens) <= limit + 1e-9


def test_each_head_gets_the_length_that_it_needs():
    on_text = torch.zeros(4, 4, 3)
    for kv_head in range(4):
        on_text[kv_head, kv_head, :kv_head] = 1.0
    options = options_for(4)
    choice = allocate(effects_of(on_text, torch.zeros(0, 4, 3), torch.zeros(0)), options, 0.34, SETTINGS)
    assert list(options.chosen(choice).values()) == [[32, 128, 512, None]]


def test_of_heads_that_stand_in_for_each_other_not_all_are_lost():
    """Each of the first three alone costs less than any of the others, yet together they hold the answer."""
    on_answers = torch.zeros(1, 6, 3)
    on_answers[0, :3] = -4.0
    on_text = torch.zeros(3, 6, 3)
    for row in range(3):
        on_text[row, 3 + row] = 2.5
    effects = effects_of(on_text, on_answers, torch.tensor([9.0]))
    choice = allocate(effects, options_for(6), 0.52, SETTINGS)
    assert (choice[:3] == WHOLE).sum() == 1
    assert (choice[3:] == WHOLE).sum() == 2


def test_the_search_ends_near_the_smallest_share_that_passes():
    options = options_for(40)
    on_text = torch.rand(20, 40, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([3, 2, 1])
    effects = effects_of(on_text, torch.zeros(0, 40, 3), torch.zeros(0))
    best = smallest_acceptable(lambda choice: options.share(choice) >= 0.4, effects, options, SETTINGS)
    assert 0.4 <= options.share(best) < 0.45
    never = smallest_acceptable(lambda _: False, effects, options, SETTINGS)
    assert never.tolist() == [WHOLE] * 40
