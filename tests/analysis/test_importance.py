import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from heapq import nlargest
from importlib.resources import files

import pytest
import torch
from scipy.stats import spearmanr

from manyheads.analysis.gradients import head_gradients
from manyheads.analysis.importance.ov_norm import writes_little
from manyheads.analysis.importance.ranker import Ranker
from manyheads.analysis.text_pass import measure_text
from manyheads.compute.distributed import sharded_batches
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.fit.statistics import output_moments
from manyheads.edit.pruning.surgeon import Surgeon
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import open_model
from manyheads.models.batch import Example
from manyheads.models.hooks.relevance import propagating_relevance
from manyheads.models.hooks.sites import ablated, add_hook

from support.explained import reading, short_examples, without_biases
from support.hand_built import hand_built
from support.tiny import prose, tiny_model

KINDS = [("gpt2", None), ("bert", None), ("t5", None), ("bart", None), ("bert", "ForSequenceClassification")]


@pytest.mark.parametrize("to_zero", [False, True])
@pytest.mark.parametrize(("family", "auto"), KINDS)
def test_the_sweeps_equal_whole_forward_passes(family, auto, to_zero):
    with reading(tiny_model(family, auto)) as tokenizing:
        hooked, task = tokenizing.hooked, Task(tokenizing.hooked)
        ranker = Ranker(hooked, short_examples(tokenizing), 0, to_zero)
        (batch,) = ranker.batches
        intact = task.outputs(batch).double().log_softmax(-1)

        def divergence(heads):
            with ablated(hooked.layers, heads, ranker.replacements()):
                changed = task.outputs(batch).double().log_softmax(-1)
            return torch.nn.functional.kl_div(changed, intact, reduction="batchmean", log_target=True).item()

        without, alone = ranker.scores("ablation"), ranker.scores("solo")
        for layer in hooked.layers:
            head, *others = layer.heads
            assert without[head] == pytest.approx(divergence([head]), rel=1e-3, abs=1e-6)
            assert alone[head] == pytest.approx(divergence(others), rel=1e-3, abs=1e-6)


def test_fisher_estimates_ablation_in_size_and_order():
    model = tiny_model("llama")
    for block in model.model.layers:
        block.self_attn.o_proj.weight.data *= torch.tensor([0.02, 0.04, 0.08, 0.16]).repeat_interleave(8)
    with reading(model) as tokenizing:
        ranker = Ranker(tokenizing.hooked, short_examples(tokenizing, [250] * 16), 0)
        estimate, exact = ranker.scores("fisher"), ranker.scores("ablation")
    assert estimate == pytest.approx(exact, rel=0.4)
    assert spearmanr(list(estimate.values()), list(exact.values())).statistic > 0.9


@pytest.mark.parametrize("to_zero", [False, True])
def test_fisher_in_one_pass_equals_its_definition_with_the_mean_known(to_zero):
    with reading(tiny_model("bert")) as tokenizing:
        ranker = Ranker(tokenizing.hooked, short_examples(tokenizing, range(40, 280, 20)), 0, to_zero)
        task, means, sums, predictions = ranker.task, ranker.replacements(), torch.zeros(2, 2, 4), 0
        assert len(ranker.batches) > 1
        for batch, generator in sharded_batches(ranker.batches, 0, ""):
            found, count = head_gradients(
                task, batch, partial(task.distribution.sampled_gradient, generator=generator)
            )
            predictions += count
            for layer, (z, gradient) in found.items():
                effects = (gradient * (z if to_zero else z - means[layer])).sum(-1)
                for total, run in zip(sums, (4, 64), strict=True):
                    for end in range(1, effects.shape[1] + run):
                        total[layer.index] += effects[:, max(0, end - run) : end].sum(1).square().sum(0) / run
        scores = list(ranker.scores("fisher").values())
    short, long = sums.flatten(1) / (2 * predictions)
    runs = sum(max(len(example) / 64, 1) for batch in ranker.batches for example in batch.examples)
    margin = math.exp(1.5 * math.sqrt(2 / (3 * runs)))
    assert scores == pytest.approx(short.clamp(long / margin, long * margin).tolist(), rel=1e-3)


@pytest.mark.parametrize("to_zero", [False, True])
def test_spot_checks_find_a_large_effect_that_the_estimate_missed(to_zero):
    with reading(hand_built()) as tokenizing:
        texts = [line[:20] * 6 for line in prose()[:4]]
        ranker = Ranker(tokenizing.hooked, [tokenizing.encode(text).example for text in texts], 0, to_zero)
        exact = ranker.scores("ablation")
        found = ranker.scores("fisher")
    # The induction head's predictions are so sure that they have no gradient.
    for head in (HeadId("", 0, 0), HeadId("", 1, 0)):
        assert exact[head] > 1
        assert 1 / 2 < found[head] / exact[head] < 2
    assert found[HeadId("", 1, 3)] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("lengths", [[2], [2, 3, 9], [8] * 40, [250] * 16])
def test_spot_checks_read_no_more_than_a_text_of_the_usual_length(lengths):
    model, read = tiny_model("llama"), []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: read.append(given[0].numel()))
    examples = [Example(list(range(5, 5 + min(length, 128)))) for length in lengths]
    with reading(model) as tokenizing:
        ranker = Ranker(tokenizing.hooked, examples, 0)
        read.clear()
        scores = ranker.scores("fisher")
    assert all(0 <= score < 10 for score in scores.values())
    tokens = sum(map(len, examples))
    assert sum(read[len(ranker.batches) :]) <= max(tokens, 1200)


@pytest.fixture(scope="module")
def smollm():
    with open_model("HuggingFaceTB/SmolLM2-135M-Instruct", None, LoadOptions()) as hooked:
        yield Tokenizing(hooked)


def passages_from(tokenizing, text, openings):
    """As in running text, they have no start token."""
    starts = [text.index(opening) for opening in openings]
    return [Example(tokenizing.token_ids(text[start : start + 900])[:112]) for start in starts]


def stock_ablation(model, examples, heads):
    """Each head's divergence, by torch's own hooks."""
    ids = torch.tensor([example.ids for example in examples])
    projections = [block.self_attn.o_proj for block in model.model.layers]
    means = {}
    with ExitStack() as hooks:
        for projection in projections:
            keep = projection.register_forward_pre_hook(
                lambda module, z: means.update({module: z[0].mean((0, 1))})
            )
            hooks.enter_context(keep)
        intact = model(ids).logits[:, :-1].log_softmax(-1)
    for head in heads:
        projection = projections[head.layer]
        own = torch.arange(projection.in_features) // model.config.head_dim == head.head
        with projection.register_forward_pre_hook(lambda module, z, own=own: means[module].where(own, z[0])):
            without = model(ids).logits[:, :-1].log_softmax(-1)
        yield (intact.exp() * (intact - without)).sum(-1).mean().item()


@pytest.mark.hub
@pytest.mark.parametrize(
    ("file", "openings"),
    [
        # The second token of the first passage is on the verge of becoming a sink, so its gradient is huge.
        (None, [" question turns out", " and for the recession"]),
        ("books/pride_and_prejudice.txt", [" universally acknowledged", " when he comes"]),
        ("wikitext2/valid.txt", [" known as the European", " the Atlantic"]),
    ],
)
def test_the_default_importance_is_on_ablations_scale_on_real_weights(smollm, request, file, openings):
    folder = request.getfixturevalue("test_data") / "data" if file else files("manyheads.data")
    examples = passages_from(smollm, (folder / (file or "prose.txt")).read_text("utf-8"), openings)
    ranker = Ranker(smollm.hooked, examples, 0)
    measured = measure_text(smollm, examples, ranker, weights_readable=False, passages=not file)
    heads = nlargest(5, measured.importance, key=measured.importance.get)
    exact = stock_ablation(smollm.hooked.model, examples, heads)
    ratios = {str(head): measured.importance[head] / value for head, value in zip(heads, exact, strict=True)}
    assert all(1 / 3 < ratio < 3 for ratio in ratios.values()), ratios
    assert all(passage.effect < 10 for found in measured.passages.values() for passage in found)


@pytest.mark.hub
def test_no_single_token_sets_a_heads_price_in_pruning(smollm):
    examples = passages_from(
        smollm, files("manyheads.data").joinpath("prose.txt").read_text("utf-8"), [" question turns out"]
    )
    ranker, head = Ranker(smollm.hooked, examples, 0), HeadId("", 0, 2)
    moments = output_moments(ranker.task, ranker.batches, 0, 0.999)
    surgeon = Surgeon(moments["L0.outputs"], moments["L0.gradients"], 64, bias=False, repaired=False)
    [exact] = stock_ablation(smollm.hooked.model, examples, [head])
    assert exact / 4 < surgeon.cost([head.head]) < 4 * exact


@pytest.mark.hub
@pytest.mark.slow
def test_pruning_prices_heads_that_track_the_position_on_ablations_scale():
    """Token by token, their effects come to tens of times what ablation costs."""
    prose = files("manyheads.data").joinpath("prose.txt").read_text("utf-8")
    with open_model("openai-community/gpt2", None, LoadOptions()) as hooked:
        ids = Tokenizing(hooked).token_ids(prose[:6000])
        ranker = Ranker(hooked, [Example(ids[start : start + 256]) for start in (0, 256)], 0)
        moments = output_moments(ranker.task, ranker.batches, 0, 0.999)
        outputs, mean = moments["L1.outputs"], moments["L1.outputs"][-1]
        surgeon = Surgeon(outputs - mean.outer(mean), moments["L1.gradients"], 64, bias=False, repaired=False)
        [batch] = ranker.batches
        intact = ranker.task.outputs(batch).log_softmax(-1)
        for head in (2, 10):
            with ablated(hooked.layers, {HeadId("", 1, head)}, ranker.replacements()):
                exact = (intact.exp() * (intact - ranker.task.outputs(batch).log_softmax(-1))).sum(-1).mean()
            assert exact / 4 < surgeon.cost([head]) < 4 * exact, (head, surgeon.cost([head]), exact)


@pytest.mark.parametrize("labels", [(1, 0, 1), (None, 0, None)])
def test_michel_is_the_gradient_of_a_gate_on_each_example(labels):
    model = tiny_model("bert", "ForSequenceClassification")
    with reading(model) as tokenizing:
        hooked = tokenizing.hooked
        examples = [
            replace(each, label=label) for each, label in zip(short_examples(tokenizing), labels, strict=True)
        ]
        found, total = Ranker(hooked, examples, 0).scores("michel"), 0
        gates = torch.ones(2, 4, 1, requires_grad=True)
        for example in examples:
            with torch.enable_grad(), add_hook(hooked.layers, "z", lambda layer, z: z * gates[layer.index]):
                logits = model(torch.tensor([example.ids])).logits[0]
                loss = -logits.log_softmax(0)[logits.argmax() if example.label is None else example.label]
            total += torch.autograd.grad(loss, gates)[0].abs()
    expected = total / total.norm(dim=1, keepdim=True)
    assert list(found.values()) == pytest.approx(expected.flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "opt", "llama", "qwen3", "phi3", "gemma3_text", "t5"])
def test_relevance_is_conserved_from_the_logit_to_the_embeddings(family):
    gating = {"feed_forward_proj": "gated-gelu"} if family == "t5" else {}
    model, ids, embedded = without_biases(tiny_model(family, **gating)), torch.arange(5, 14)[None], []
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids[:, :3]} if family == "t5" else {})

    def keep(_, __, output):
        embedded.append(output.detach().requires_grad_())
        return embedded[-1]

    with reading(model) as tokenizing:
        expected = model(**inputs).logits[0, -1].max()
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Embedding) and "relative" not in name:
                module.register_forward_hook(keep)
        with torch.enable_grad(), propagating_relevance(tokenizing.hooked):
            logit = model(**inputs).logits[0, -1].max()
            gradients = torch.autograd.grad(logit, embedded)
    relevance = sum((each * gradient).sum() for each, gradient in zip(embedded, gradients, strict=True))
    assert logit.item() == pytest.approx(expected.item(), abs=1e-5)
    assert relevance.item() == pytest.approx(expected.item(), abs=1e-3)


def test_the_verdict_on_heads_that_write_little():
    heads = [HeadId("", 0, number) for number in range(8)]
    sizes, importance = [0, 1, 2, 2, 4, 5, 6, 7], [0, 6.5, 2, 3, 4, 5, 6, 7]
    statistics = {"ov_norm": dict(zip(heads, sizes, strict=True)), "output_size": dict.fromkeys(heads, 1)}
    (name, verdict), *others = writes_little(statistics, dict(zip(heads, importance, strict=True))).items()
    assert (name, others) == ("ov_norm", [])
    assert verdict.spearman == pytest.approx(spearmanr(sizes, importance).statistic)
    assert (verdict.quiet, verdict.unimportant, verdict.exception, verdict.exception_rank) == (
        2,
        1,
        heads[1],
        2,
    )
