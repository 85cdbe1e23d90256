from random import Random

import pytest
import torch

from manyheads.modeling.attention import WindowedPass
from manyheads.modeling.cache import WindowedCacheLayer
from manyheads.modeling.pages import FOREVER, stripes_of
from manyheads.plan import WIDTHS, Keep
from manyheads.runtimes.vllm.grouping import MOST_GROUPS, group_stripes

from support.paged import random_case


def whole_sequence(layer, query, key, value):
    """The attention of transformers' default cache, over all of a sequence at once."""
    query, key, value = (part.transpose(0, 1)[None] for part in (query, key, value))
    distance = torch.arange(key.shape[2])[:, None] - torch.arange(key.shape[2])
    mask = ((distance >= 0) & (distance < layer.reach))[None, None]
    cached = WindowedCacheLayer(layer.keeps, None)
    current = WindowedPass.begin(cached, layer.kv_of_head, layer.rounding, key, mask, None)
    return current.attend(query, key, value, layer.softmax)[0].transpose(0, 1)


@pytest.mark.parametrize("seed", range(12))
def test_scattered_pages_give_the_attention_of_the_whole_sequence(seed):
    case = random_case(seed, is_decoding=seed % 3 == 0)
    case.store()
    rows = zip(case.sequences, case.counts, strict=True)
    expected = torch.cat([whole_sequence(case.layer, *whole)[-count:] for whole, count in rows if count])
    torch.testing.assert_close(case.plain_output(), expected, atol=1e-5, rtol=0)
    without_bits = tuple(Keep(keep.window) for keep in case.layer.keeps)
    assert (case.plain_output(keeps=without_bits) - expected).abs().max() > 0.01


@pytest.mark.parametrize("seed", range(4))
def test_groups_hold_every_stripe_long_enough_and_waste_little(seed):
    rng = Random(seed)

    def keep():
        bits = rng.choice(WIDTHS[:4]), rng.choice(WIDTHS[:4])
        return rng.choices([Keep(), Keep(256), Keep(32, bits), Keep(128, bits)], [1, 3, 20, 10])[0]

    ranks = [
        stripes_of([keep() for _ in range(128)], 128, torch.bfloat16, FOREVER) for _ in range(1 + seed % 2)
    ]
    grouping = group_stripes(ranks, 8000)
    assert len(grouping.lifetimes) <= MOST_GROUPS
    for stripes, addresses in zip(ranks, grouping.addresses, strict=True):
        ends = {}
        for (group, offset), stripe in sorted(zip(addresses, stripes, strict=True)):
            if stripe.size:
                assert grouping.lifetimes[group] >= stripe.lifetime
                assert ends.get(group, 0) <= offset
                ends[group] = offset + stripe.size
        assert max(ends.values()) <= grouping.size
    needed = max(sum(size * min(lifetime, 8000) for lifetime, size in stripes) for stripes in ranks)
    assert needed < grouping.held_bytes(8000) < 1.06 * needed
