"""The budget, and the choice of windows and bits from effects that are made up."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.analysis.far_past.effects import Effects
from manyheads.edit.windowing.allocation import allocate, smallest_acceptable
from manyheads.edit.windowing.loss import LossModel
from manyheads.edit.windowing.options import Options
from manyheads.edit.windowing.settings import WindowSettings
from manyheads.plan import WIDTHS, Keep, LayerPlan, Plan

SETTINGS = WindowSettings()
# As the costs of the ways fall on real models: dropping, keys of 1 to 3 bits, and values of 1 and 2.
WAYS = torch.tensor([1, 0.4, 0.17, 0.08, 0.3, 0.13])


def options_for(kv_heads, context=2048, widths=(0,)):
    heads = tuple(range(kv_heads))
    plan = Plan((LayerPlan("L0", 64, kv_heads, heads, heads, (Keep(),) * kv_heads),))
    return Options.of(plan, context, widths, SETTINGS)


def effects_of(on_text, on_answers=None, log_odds=None, ways=WAYS):
    """The changes are those of dropping, as [rows, kv_heads, windows]."""
    on_answers = on_text[:0] if on_answers is None else on_answers
    log_odds = torch.zeros(len(on_answers)) if log_odds is None else log_odds
    return Effects(on_text[..., None] * ways, on_answers[..., None] * ways, log_odds, log_odds < torch.inf)


def chosen(options, share, *kinds):
    loss = LossModel.of(kinds, options, SETTINGS)
    return options.plan(allocate(loss, options, share, SETTINGS))


@settings(max_examples=12)
@given(
    seed=st.integers(0, 99),
    share=st.floats(0.1, 0.99),
    context=st.sampled_from([256, 1024, 2048]),
    widths=st.sampled_from([(0,), (0, 2, 4), (0, *WIDTHS)]),
)
def test_the_budget_holds_at_the_context_and_nearly_so_for_a_prompt(seed, share, context, widths):
    options = options_for(12, context, widths)
    changes = torch.randn(2, 6, 12, len(options.windows), generator=torch.Generator().manual_seed(seed))
    plan = chosen(options, share, effects_of(*changes))
    for tokens, limit in ((context, share), (context - min(256, context // 4), share + 0.03)):
        assert plan.cache_bytes(tokens) / (12 * tokens * 2 * 64 * 2) <= limit + 1e-9
    assert {width for keep in plan.layers[0].keeps for width in keep.bits or ()} <= set(widths)


def test_each_head_gets_the_length_that_it_needs():
    on_text = torch.zeros(4, 4, 3)
    for kv_head in range(4):
        on_text[kv_head, kv_head, :kv_head] = 1.0
    [layer] = chosen(options_for(4), 0.35, effects_of(on_text)).layers
    assert layer.keeps == (Keep(32), Keep(128), Keep(512), Keep())


def test_bits_go_to_the_heads_that_need_them_and_to_keys_and_values_apart():
    on_text = torch.diag(torch.tensor([1e-4, 0.1, 1.0]))[..., None].expand(-1, -1, 5)
    keys_matter = WAYS * torch.tensor([1, 1, 1, 1, 0.1, 0.1])
    [layer] = chosen(options_for(3, widths=(0, *WIDTHS)), 0.15, effects_of(on_text, ways=keys_matter)).layers
    idle, some, most = (keep.bits for keep in layer.keeps)
    assert idle is None
    assert sum(some) < sum(most)
    assert most[0] > most[1]


def test_a_far_past_that_only_one_kind_of_text_needs_is_priced_by_that_kind():
    options = options_for(1, widths=(0, 2))
    needing, indifferent = effects_of(torch.ones(1, 1, 5)), effects_of(torch.zeros(9, 1, 5))
    costs = [LossModel.of(kinds, options, SETTINGS).own_cost for kinds in ([needing], [needing, indifferent])]
    dropping = options.keeps.index(Keep(16))
    assert costs[1][0, dropping] == costs[0][0, dropping] > 0


def test_of_heads_that_stand_in_for_each_other_not_all_are_lost():
    """Each of the first three alone costs less than any of the others, yet together they hold the answer."""
    on_answers = torch.zeros(1, 6, 3)
    on_answers[0, :3] = -4.0
    on_text = torch.zeros(3, 6, 3)
    for row in range(3):
        on_text[row, 3 + row] = 2.5
    [layer] = chosen(options_for(6), 0.52, effects_of(on_text, on_answers, torch.tensor([9.0]))).layers
    assert (layer.keeps[:3].count(Keep()), layer.keeps[3:].count(Keep())) == (1, 2)


def test_the_search_ends_near_the_smallest_share_that_passes():
    options = options_for(40)
    on_text = torch.rand(20, 40, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([3, 2, 1])
    loss = LossModel.of([effects_of(on_text)], options, SETTINGS)
    best = smallest_acceptable(lambda choice: options.share(choice) >= 0.4, loss, options, SETTINGS)
    assert 0.4 <= options.share(best) < 0.45
    assert options.plan(smallest_acceptable(lambda _: False, loss, options, SETTINGS)) == options.present
