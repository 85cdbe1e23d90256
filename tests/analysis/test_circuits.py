import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads import ManyheadsError
from manyheads.analysis.census import CensusOptions, probe_roles, take_census
from manyheads.analysis.circuits.composition import LayerFactors, composition
from manyheads.analysis.circuits.maps import Factored, layer_maps
from manyheads.analysis.circuits.vocabulary import Vocabulary
from manyheads.analysis.circuits.words import effective_embeddings
from manyheads.data.prompts import tokenize_prompts
from manyheads.files.text.prompts import Prompt
from manyheads.models.hooks.residual import watching_residual
from manyheads.models.hooks.sites import recording
from manyheads.models.weights.embeddings import embedding
from manyheads.models.weights.norms import Streams, output_norm, query_key_norms
from manyheads.models.weights.views import read_weights, write_weights

from support.explained import reading, short_examples, without_biases
from support.tiny import FAMILIES, tiny_model

POST_NORM_OPT = {"do_layer_norm_before": False, "word_embed_proj_dim": 16}


def dense(factored):
    return factored.left.mT @ factored.right


@pytest.mark.parametrize("family", FAMILIES)
def test_the_maps_give_the_models_own_scores_and_outputs(family):
    """This holds the folding of norms, GQA's grouping and RoPE's offset to what the model really computes."""
    with reading(without_biases(tiny_model(family))) as tokenizing:
        hooked = tokenizing.hooked
        streams, layer = Streams(hooked), hooked.layers[-1]
        read_points, inputs = (streams.query_read_point(layer), streams.key_read_point(layer)), {}
        for read_point in read_points:
            read_point.norm.module.register_forward_pre_hook(
                lambda module, given: inputs.update({module: given[0][0]})
            )
        with (
            recording([layer], "q") as q,
            recording([layer], "k") as k,
            recording([layer], "pattern") as pattern,
            recording([layer], "z") as z,
        ):
            hooked.run(hooked.batches(short_examples(tokenizing)[:1])[0])
        at_queries, at_keys = (
            inputs[each.norm.module] / each.norm.divisor(inputs[each.norm.module]) for each in read_points
        )
        weights = read_weights(layer)
        for query, key in ((7, 7), (9, 2)):
            maps = layer_maps(hooked, streams, layer, query - key)
            scores = dense(maps.qk) @ at_keys[key] @ at_queries[query]
            expected = (q[layer][0, query] * k[layer][0, key]).sum(-1)
            if query_key_norms(layer)[0].module:
                assert torch.equal(scores.sign(), expected.sign())
            else:
                scaled_early = layer.d_head**-0.5 if family == "opt" else 1
                torch.testing.assert_close(scores * scaled_early, expected, atol=1e-4, rtol=1e-4)
        written = output_norm(layer).passed(z[layer][0].transpose(0, 1) @ weights.W_O)
        expected = streams.end(layer.in_decoder).norm.centred(written)
        torch.testing.assert_close(
            pattern[layer][0] @ at_keys @ dense(maps.ov), expected, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(("family", "settings"), [("bert", {}), ("distilbert", {}), ("opt", POST_NORM_OPT)])
def test_a_post_norm_stream_carries_a_vector_through_every_norm(family, settings):
    model = without_biases(tiny_model(family, num_hidden_layers=3, **settings))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and not any(
            kept in name for kept in ("word_emb", "embed_tokens", "project_in")
        ):
            parameter.data.zero_()
    with reading(model) as tokenizing:
        hooked, arrived = tokenizing.hooked, {}
        (batch,) = hooked.batches(short_examples(tokenizing)[:1])
        with watching_residual(hooked.layers, arrived.__setitem__):
            hooked.run(batch)
        streams, layer = Streams(hooked), hooked.layers[2]
        read_point = streams.query_read_point(layer)
        carried = read_point.norm.passed(
            streams.carried(embedding(hooked, batch.ids[0].tolist()), 0, read_point)
        )
    assert torch.cosine_similarity(carried, arrived[layer][0]).min() > 1 - 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_effective_embeddings_are_the_models_own_states_after_its_first_mlp(family):
    model, tokens = tiny_model(family), [7, 20, 33]
    with reading(model) as tokenizing:
        hooked = tokenizing.hooked
        streams, layer = Streams(hooked), next(layer for layer in hooked.layers if layer.index)
        found = effective_embeddings(hooked, streams, layer, tokens)
        if not layer.pre_norm:
            found = streams.query_read_point(layer).norm.module(found)
        stack = model.get_encoder() if hooked.has_decoder else model
        where = {} if hooked.has_decoder else {"position_ids": torch.full((3, 1), 8)}
        states = stack(
            input_ids=torch.tensor(tokens)[:, None], output_hidden_states=True, **where
        ).hidden_states
    torch.testing.assert_close(found, states[layer.index][:, 0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5", "bart"])
def test_composition_equals_the_multiplied_out_definition(family):
    # Wider than one tile, and no multiple of it.
    with reading(tiny_model(family, hidden_size=160)) as tokenizing:
        hooked = tokenizing.hooked
        write_weights(hooked.layers[0], read_weights(hooked.layers[0]).keeping([0, 1, 3]))
        streams = Streams(hooked)
        maps = {layer: layer_maps(hooked, streams, layer) for layer in hooked.layers}
        found = composition(streams, [LayerFactors.of(*each) for each in maps.items()])
    heads = [
        (order, layer, index) for order, layer in enumerate(maps) for index in range(len(layer.head_ids))
    ]
    for row, (first, earlier, one) in enumerate(heads):
        for column, (second, later, other) in enumerate(heads):
            qk, ov = dense(maps[later].qk)[other], dense(maps[later].ov)[other]
            for port, B in (("q", qk), ("k", qk.T), ("v", ov)):
                reads_decoder = later.in_decoder if port == "q" else later.stack == "dec"
                if first >= second or earlier.in_decoder != reads_decoder:
                    assert found[port][row, column].isnan()
                    continue
                read_point = streams.query_read_point(later) if port == "q" else streams.key_read_point(later)
                A = streams.carried(dense(maps[earlier].ov)[one], streams.depth(earlier), read_point)
                assert abs(found[port][row, column] - (A @ B).norm() / A.norm() / B.norm()) < 1e-5


@settings(max_examples=20)
@given(st.integers(1, 6), st.integers(6, 20), st.integers(0, 6), st.integers(0, 99))
def test_a_factored_maps_spectrum_is_its_singular_values_at_any_rank(d_head, d_model, dead, seed):
    left, right = torch.randn(2, 3, d_head, d_model, generator=torch.Generator().manual_seed(seed))
    left[:, :dead] = 0
    factored = Factored(left, right)
    expected = torch.linalg.svdvals(dense(factored))[:, :d_head]
    torch.testing.assert_close(factored.spectrum().float(), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt_neox", "llama"])
def test_copying_equals_that_of_the_whole_token_to_logit_matrix(family):
    model = tiny_model(family)
    with reading(model) as tokenizing:
        hooked = tokenizing.hooked
        streams, layer = Streams(hooked), hooked.layers[1]
        maps = layer_maps(hooked, streams, layer)
        found = Vocabulary(tokenizing, streams, 8).copying(layer, maps)[3]
        written = (
            model.get_input_embeddings().weight @ dense(maps.ov)[3] * streams.end(False).norm.module.weight
        )
        logits = (written @ model.get_output_embeddings().weight.T).double()
    eigenvalues = torch.linalg.eigvals(logits - logits.mean(1, keepdim=True))
    assert abs(found - eigenvalues.real.sum() / eigenvalues.abs().sum()) < 1e-3


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5"])
def test_a_pruned_model_measures_like_a_masked_one(family):
    """Layers with gaps, uneven KV groups and no heads at all."""
    ending = "<mask>" if family == "bert" else ""
    prompts = [Prompt(f"She saw{ending}", " the", " a", f"He had{ending}")]

    def census(prune):
        with reading(
            tiny_model(family, **{"num_layers" if family == "t5" else "num_hidden_layers": 3})
        ) as tokenizing:
            layers = tokenizing.hooked.layers
            for layer, kept in ((layers[0], [0, 1, 3]), (layers[1], []), (layers[-1], [2])):
                weights = read_weights(layer)
                weights.W_O[[index for index in range(4) if index not in kept]] = 0
                write_weights(layer, weights.keeping(kept) if prune else weights)
            extras = CensusOptions(
                methods=["ablation", "solo", "michel", "lrp"],
                prompts=tokenize_prompts(tokenizing, prompts)[0],
            )
            return take_census(tokenizing, short_examples(tokenizing), 0, extras), tokenizing.hooked.heads

    (pruned, heads), (masked, _) = census(True), census(False)
    assert list(pruned.wiring.heads) == heads
    assert {"ov_norm", "solo", "lrp", "direct_effect", "patch_effect"} <= set(pruned.statistics)
    for name, scores in pruned.statistics.items():
        assert scores == pytest.approx({head: masked.statistics[name][head] for head in scores}, abs=1e-4), (
            name
        )
    last, whole = pruned.wiring.heads[heads[-1]], masked.wiring.heads[heads[-1]]
    assert [each.head for each in last.composes_with["k"][:3]] == [
        each.head for each in whole.composes_with["k"][:3]
    ]


def test_a_model_with_no_heads_left_has_no_roles_and_is_refused_a_census():
    with reading(tiny_model("gpt2")) as tokenizing:
        for layer in tokenizing.hooked.layers:
            write_weights(layer, read_weights(layer).keeping([]))
        assert not any(probe_roles(tokenizing, 0).values())
        with pytest.raises(ManyheadsError, match="no attention heads left"):
            take_census(tokenizing, short_examples(tokenizing), 0, CensusOptions())
