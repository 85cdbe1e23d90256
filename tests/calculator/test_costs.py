from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from manyheads.calculator.configs.describe import describe_attention
from manyheads.calculator.costs import Costs, Workload, count_alike
from manyheads.calculator.layers import AttentionLayer


@st.composite
def any_costs(draw):
    def layer(stack):
        kv_heads, d_head = draw(st.integers(1, 4)), draw(st.integers(1, 16))
        window = None if stack == "cross" else draw(st.none() | st.integers(1, 60))
        return AttentionLayer(stack, 0, 16, 2 * kv_heads, kv_heads, d_head, d_head, window)

    stacks = ["dec", *draw(st.lists(st.sampled_from(["dec", "cross"]), max_size=4))]
    dtype = draw(st.sampled_from(["fp32", "bf16", "int4"]))
    load = Workload(draw(st.integers(1, 100)), draw(st.integers(1, 5)), dtype, draw(st.integers(1, 20)))
    return Costs(count_alike(map(layer, stacks)), load)


def changed(costs, **changes):
    return replace(costs, workload=replace(costs.workload, **changes))


def held(costs):
    return costs.cache_bytes + costs.cross_cache_bytes


@given(any_costs(), st.integers(1, 50_000))
def test_what_fits_is_the_most_that_fits(costs, memory):
    context, batch = costs.max_context(memory), costs.max_batch(memory)
    if context is None:
        assert held(changed(costs, context=10**9)) <= memory
    else:
        assert context == 0 or held(changed(costs, context=context)) <= memory
        assert held(changed(costs, context=context + 1)) > memory
    assert held(changed(costs, batch=batch)) <= memory < held(changed(costs, batch=batch + 1))


@given(any_costs())
def test_the_crossover_is_the_first_context_whose_cache_matches_the_weights(costs):
    weights, context = costs.workload.bytes_of(costs.parameters), costs.crossover_context
    if context is None:
        assert changed(costs, context=10**9).cache_bytes < weights
    else:
        before, at = (changed(costs, context=tokens).cache_bytes for tokens in (context - 1, context))
        assert before < weights <= at


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("window", [None, 4])
def test_flops_are_those_that_torch_counts_in_a_decode_step(window):
    config = transformers.MistralConfig(
        hidden_size=48,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        num_hidden_layers=2,
        intermediate_size=8,
        vocab_size=8,
        sliding_window=window,
        attn_implementation="eager",
    )
    model, tokens = transformers.MistralModel(config), torch.zeros(1, 10, dtype=torch.long)
    cache = model(tokens[:, :-1], use_cache=True).past_key_values
    with FlopCounterMode(display=False) as counter:
        model(tokens[:, -1:], past_key_values=cache)
    by_module = counter.get_flop_counts()
    counted = sum(sum(ops.values()) for name, ops in by_module.items() if name.endswith("self_attn"))
    layers = describe_attention(config.to_dict()).layers
    assert Costs(count_alike(layers), Workload(context=10)).flops_per_token == counted


def test_an_encoder_decoder_counts_what_one_decoded_token_costs():
    t5 = {"model_type": "t5", "d_model": 16, "num_heads": 2, "d_kv": 8, "num_layers": 1}
    costs = Costs(count_alike(describe_attention(t5).layers), Workload(context=3, source_context=7))
    own, cross = 2 * 4 * 16 * 16 + 4 * 16 * 3, 2 * 2 * 16 * 16 + 4 * 16 * 7
    assert costs.flops_per_token == own + cross
    assert costs.parameters == 3 * 4 * 16 * 16
