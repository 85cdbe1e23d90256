"""Edges against a slow run of the model itself, which gives each input its own stream in a forward pass of its own."""

import pytest
import torch

import manyheads
from manyheads.analysis.tracing.circuit import score_edges
from manyheads.analysis.tracing.edges import GRADIENT_STEPS, Graph, Subgraph
from manyheads.analysis.tracing.refining import refined_strengths
from manyheads.analysis.tracing.runs import PairedRuns, Runs
from manyheads.analysis.tracing.task import PromptBatch
from manyheads.data.prompts import tokenize_prompts
from manyheads.files.text.prompts import read_prompts
from manyheads.models.hooks.graph import Decoder

from support.explained import reading
from support.tiny import tiny_model

ROW = {"prompt": "and to the water of", "corrupt": "and to a water of", "answer": " the", "wrong": " to"}


def slow_run(hooked, graph, task, edges, clean_share):
    """The metric, the stream given to each target, and each source's change."""
    model, ids = hooked.model, task.batch.ids
    weights = manyheads.weights(model)
    norms = [(block.attention_norm, block.mlp_norm) for block in graph.decoder.blocks]
    final_norm = model.base_model.get_submodule(hooked.layers[0].spec.final_norm)

    def observe(ids):
        seen = {}
        mlps = [layer.block.mlp for layer in hooked.layers]
        hooks = [
            module.register_forward_hook(lambda m, i, o: seen.update({m: (i[0], o)}))
            for module in (*sum(norms, ()), *mlps, final_norm)
        ]
        with manyheads.capture(model) as heads:
            logits = model(ids).logits
        for hook in hooks:
            hook.remove()
        return seen, heads, logits

    def given(norm, name, site):
        target = graph.targets.index((name, site))
        kept = [change for source, change in changes.items() if edges[target, graph.sources.index(source)]]
        streams[target] = (corrupt[norm][0] + sum(kept)).requires_grad_()
        return norm.register_forward_pre_hook(lambda *_: streams[target])

    corrupt, corrupt_heads, _ = observe(task.corrupted().batch.ids)
    first_norm = norms[0][0]
    changes = {"embed": clean_share * (observe(ids)[0][first_norm][0] - corrupt[first_norm][0])}
    streams = {}
    for layer, (attention_norm, mlp_norm) in zip(hooked.layers, norms, strict=True):
        for head in map(str, layer.heads):
            own = {}
            for site in "qkv":
                with given(attention_norm, head, site):
                    own[site] = getattr(observe(ids)[1][head], site)
            q, k, v = (manyheads.patch(model, {head: own[site]}, site) for site in "qkv")
            with q, k, v:
                changes[head] = (observe(ids)[1][head].z - corrupt_heads[head].z) @ weights[head].W_O
        with given(mlp_norm, f"MLP{layer.index}", None):
            changes[f"MLP{layer.index}"] = observe(ids)[0][layer.block.mlp][1] - corrupt[layer.block.mlp][1]
    with given(final_norm, "logits", None):
        logits = observe(ids)[2][0, -1]
    return (
        logits[task.prompts[0].answer] - logits[task.prompts[0].wrong],
        streams,
        torch.stack(list(changes.values())),
    )


def test_a_circuits_run_and_scores_equal_the_slow_ones():
    with reading(tiny_model("qwen3", num_attention_heads=2, num_key_value_heads=1)) as tokenizing:
        hooked = tokenizing.hooked
        graph = Graph(Decoder(hooked, "a test"))
        task = PromptBatch(hooked, tokenize_prompts(tokenizing, read_prompts([ROW]))[0])
        runs = PairedRuns(graph.decoder, task)
        drawn = torch.rand(graph.all_edges.shape, generator=torch.Generator().manual_seed(1))
        edges = graph.connected(graph.all_edges & (drawn < 0.7))
        subgraph = Subgraph(graph, edges)

        value, _, changes = slow_run(hooked, graph, task, edges, 1.0)
        assert runs.metric(subgraph.run(runs)).item() == pytest.approx(value.item(), abs=1e-5)
        expected = torch.zeros(edges.shape)
        for step in range(GRADIENT_STEPS):
            with torch.enable_grad():
                value, streams, _ = slow_run(hooked, graph, task, edges, (step + 0.5) / GRADIENT_STEPS)
                gradients = torch.autograd.grad(value, list(streams.values()), materialize_grads=True)
            expected[list(streams)] += (
                torch.stack(gradients).flatten(1) @ changes.flatten(1).T / GRADIENT_STEPS
            )
        torch.testing.assert_close(subgraph.score(runs)[0] * edges, expected * edges, atol=1e-5, rtol=1e-3)
        assert (expected * edges).abs().max() > 1e-2


def test_gpt2s_shape_has_the_published_number_of_edges_and_any_size_is_connected():
    with reading(
        tiny_model("gpt2", num_hidden_layers=12, num_attention_heads=12, hidden_size=24)
    ) as tokenizing:
        graph = Graph(Decoder(tokenizing.hooked, "a test"))
    assert graph.all_edges.sum() == 32_491
    scores = torch.randn(graph.all_edges.shape, generator=torch.Generator().manual_seed(0))
    for size in (0, 1, 30, 1000):
        kept = graph.strongest(scores.abs(), size)
        assert torch.equal(graph.connected(kept), kept)
        assert kept.sum() == size if size > 1 else kept.sum() <= size


def test_refining_brings_the_circuit_nearer_to_the_model_than_one_scoring():
    # Over several models, since on any one the search turns on the machine's rounding.
    once, refined = torch.tensor([errors_of_both_scorings(seed) for seed in range(5)]).sum(0)
    assert refined < 0.95 * once


def errors_of_both_scorings(seed):
    with reading(tiny_model("llama", seed=seed)) as tokenizing:
        graph = Graph(Decoder(tokenizing.hooked, "a test"))
        runs = Runs(graph.decoder, tokenize_prompts(tokenizing, read_prompts([ROW]))[0], None, 1)
        strengths = score_edges(graph, runs).sums[0].abs()
        expected = graph.decoder.logits(runs[0].clean_final_stream[runs[0].reads]).softmax(-1)
        errors = []
        for tried in (strengths, refined_strengths(graph, strengths, 20, runs, seed=0)):
            found = graph.decoder.logits(Subgraph(graph, graph.strongest(tried, 20)).run(runs[0]))
            errors.append((found.softmax(-1) - expected).abs().sum())
    return errors
