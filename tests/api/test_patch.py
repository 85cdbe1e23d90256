from functools import partial

import pytest
import torch

from manyheads import ManyheadsError, mask
from manyheads.api.capture import capture
from manyheads.api.patch import patch
from manyheads.models.discovery import find_layers
from manyheads.models.hooks.nodes import HEAD_SITES

from support.tiny import tiny_inputs, tiny_model

close = torch.testing.assert_close
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama").requires_grad_(False)


@pytest.fixture(scope="module")
def ids(model):
    return tiny_inputs(model)["input_ids"][:, :7]


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bert", "t5"])
def test_a_sites_own_value_changes_nothing_and_zero_is_a_mask(family):
    model = tiny_model(family).requires_grad_(False)
    inputs = tiny_inputs(model)
    heads = [str(layer.heads[1]) for layer in find_layers(model)]
    with capture(model, heads, HEAD_SITES) as seen:
        intact = model(**inputs).logits
    with mask(model, heads):
        masked = model(**inputs).logits
    for site in HEAD_SITES:
        with patch(model, {head: getattr(seen[head], site) for head in heads}, site):
            close(model(**inputs).logits, intact, atol=1e-5, rtol=0)
    for site in ("v", "pattern", "z", "output"):
        with patch(model, dict.fromkeys(heads, 0), site):
            close(model(**inputs).logits, masked, atol=1e-5, rtol=0)


@pytest.mark.parametrize("site", ["k", "v"])
def test_the_heads_that_share_a_kv_head_are_left_alone(model, ids, site):
    with capture(model) as intact:
        model(ids)
    with patch(model, {"L0H0": lambda tensor: tensor.flip(0)}, site), capture(model) as changed:
        model(ids)
    close(changed["L0H1"].z, intact["L0H1"].z)
    close(getattr(changed["L0H0"], site), getattr(intact["L0H0"], site).flip(0))
    assert not torch.allclose(changed["L0H0"].z, intact["L0H0"].z)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (2, [[2], [2]]),
        ([0, -1], [[0, 6], [0, 6]]),
        (slice(-2, None), [[5, 6], [5, 6]]),
        (range(1, 3), [[1, 2], [1, 2]]),
        (torch.tensor([4, -1]), [[4], [6]]),
        (torch.tensor([[0, 1], [2, 3]]), [[0, 1], [2, 3]]),
        (torch.arange(7) == torch.tensor([[1], [4]]), [[1], [4]]),
    ],
)
def test_a_patch_keeps_to_its_positions(model, ids, positions, expected):
    with patch(model, {"L1H2": torch.zeros(8)}, positions=positions), capture(model, "L1H2") as seen:
        model(ids)
    assert [(row == 0).all(-1).nonzero().flatten().tolist() for row in seen["L1H2"].z] == expected


def test_a_tensor_may_hold_just_the_listed_positions(model, ids):
    rows = torch.randn(2, 2, 8)
    with patch(model, {"L1H2": rows}, positions=[-1, 3]), capture(model, "L1H2") as seen:
        model(ids)
    assert torch.equal(seen["L1H2"].z[:, [6, 3]], rows)


@pytest.mark.parametrize("site", HEAD_SITES)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_positions_are_absolute_in_a_generation(family, site, ids):
    model = tiny_model(family)
    with torch.no_grad(), capture(model, "L0H1", site) as other:
        model(ids.flip(0))
    logits = []
    for cached in (True, False):
        with (
            patch(model, {"L0H1": getattr(other["L0H1"], site)}, site),
            patch(model, {"L1H0": -3}, site, positions=[8]),
        ):
            written = model.generate(
                ids, use_cache=cached, output_logits=True, return_dict_in_generate=True, **GREEDY
            )
        logits.append(torch.stack(written.logits))
    close(*logits, atol=1e-4, rtol=0)


def test_each_row_and_its_beams_get_their_own_vector_at_their_own_position(model, ids):
    last, vectors = torch.tensor([6, 4]), torch.randn(2, 8)
    with patch(model, {"L1H2": vectors}, positions=last), capture(model, "L1H2") as seen:
        model.generate(ids, num_beams=2, **GREEDY)
    assert torch.equal(seen["L1H2"].z[range(4), [6, 6, 4, 4]], vectors.repeat_interleave(2, 0))
    assert not torch.equal(seen["L1H2"].z[0, 4], vectors[0])


def test_one_index_a_row_patches_nothing_else(model, ids):
    with patch(model, {"L1H2": 0}, positions=torch.tensor([6, 4])), capture(model, "L1H2") as seen:
        model(ids)
    assert (seen["L1H2"].z == 0).all(-1).nonzero().tolist() == [[0, 6], [1, 4]]


@pytest.mark.parametrize(
    "options",
    [{"prefill_chunk_size": 8}, {"use_cache": False}, {"prompt_lookup_num_tokens": 2}, "prefix", "bound"],
)
def test_negative_positions_count_from_the_prompts_end_however_it_is_read(model, options):
    prompt = torch.arange(10, 20).repeat(1, 2)
    earlier = partial(model.generate, prefill_chunk_size=8)
    with patch(model, {"L1H2": 0, "MLP0": 0}, positions=-1), capture(model, ["L1H2", "MLP0"]) as seen:
        if options == "prefix":
            options = {"cache" if "cache" in (read := model(prompt[:, :5])) else "past_key_values": read[1]}
        earlier(prompt, **GREEDY) if options == "bound" else model.generate(prompt, **GREEDY, **options)
    for tensor in (seen["L1H2"].z, seen["MLP0"].output):
        assert (tensor[0, 5:] == 0).all(-1).nonzero().flatten().tolist() == [19 - 5]


@pytest.mark.parametrize("family", ["llama", "opt"])
def test_a_stream_and_an_mlp_are_patched_as_the_weights_would_be(family, ids):
    model, vector = tiny_model(family).requires_grad_(False), torch.randn(32)
    with patch(model, {"L0": lambda stream: stream + vector, "MLP1": 0}):
        patched = model.generate(ids, output_logits=True, return_dict_in_generate=True, **GREEDY)
    model.get_input_embeddings().weight = torch.nn.Parameter(model.get_input_embeddings().weight + vector)
    block = find_layers(model)[1].block
    for parameter in (block.fc2 if family == "opt" else block.mlp.down_proj).parameters():
        parameter.zero_()
    close(torch.stack(patched.logits, 1), model(patched.sequences[:, :-1]).logits[:, 6:], atol=1e-4, rtol=0)


def test_a_capture_sees_what_was_patched_further_up_in_the_head(model, ids):
    with (
        capture(model, "L1H2", "q") as outer,
        patch(model, {"L1H2": 0}, "q_unrotated"),
        patch(model, {"L1H2": 0}, "output"),
        capture(model, "L1H2", "output") as inner,
    ):
        model(ids)
    assert not outer["L1H2"].q.any()
    assert not inner["L1H2"].output.any()


def test_patches_nest_and_pass_gradients(model, ids):
    gate = torch.tensor(3.0, requires_grad=True)
    with (
        capture(model, "L0H0") as before,
        patch(model, {"L0H0": gate}),
        patch(model, {"0.0": lambda z: z.add_(1)}),
        capture(model, "L0H0") as after,
    ):
        model(ids).logits.sum().backward()
    close(after["L0H0"].z, 3 * before["L0H0"].z + 1)
    close(gate.grad, (after["L0H0"].z.grad * before["L0H0"].z).sum())


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        (["L0H0"], {}, "use mask"),
        ({"L0H0": "zero"}, {}, "a tensor, a finite number or a function"),
        ({"L0H0": 1, "0.0": 2}, {}, "named twice"),
        ({"L0H0": torch.zeros(2, 7, 5)}, {}, "last axis"),
        ({"L0H0": torch.zeros(3, 7, 8)}, {}, "a row for each"),
        ({"L0H0": 0}, {"positions": torch.tensor([1, 2, 3])}, "give a list"),
        ({"MLP0": 0}, {"site": "pattern"}, "name a head"),
        ({"L0H0": torch.zeros(2, 5, 8)}, {}, "too few positions"),
        ({"L0H0": torch.zeros(2, 9, 8)}, {}, "only 7 tokens"),
        ({"L0H0": lambda z: None}, {}, "returned NoneType"),
        ({"L0H0": 0}, {"positions": [7]}, "only 7 tokens"),
        ({"L0H0": 0}, {"positions": -8}, "before the input"),
        ({"L0H0": 0}, {"positions": [0.5]}, "positions is an index"),
    ],
)
def test_a_patch_that_does_not_fit_is_refused(model, ids, changes, options, cause):
    with pytest.raises(ManyheadsError, match=cause), patch(model, changes, **options):
        model(ids)


def test_a_model_that_was_compiled_before_is_patched_and_masked_too(ids):
    inner = tiny_model("gpt2", num_hidden_layers=1).requires_grad_(False)
    compiled = torch.compile(inner, backend="eager")
    intact = compiled(ids).logits
    with mask(inner, "L0H0"):
        expected = inner(ids).logits
    for context in (patch(compiled, {"L0H0": 0}), mask(compiled, "L0H0")):
        with context:
            close(compiled(ids).logits, expected)
    close(compiled(ids).logits, intact)
