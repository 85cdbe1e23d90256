from dataclasses import replace
from functools import partial

import pytest
import torch
from scipy.stats import spearmanr

from manyheads.analysis.gradients import head_gradients
from manyheads.analysis.importance.ov_norm import writes_little
from manyheads.analysis.importance.ranker import Ranker
from manyheads.compute.distributed import sharded_batches
from manyheads.evaluation.task import Task
from manyheads.heads import HeadId
from manyheads.models.hooks.relevance import propagating_relevance
from manyheads.models.hooks.sites import ablated, add_hook

from support.explained import reading, short_examples, without_biases
from support.tiny import tiny_model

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
    assert estimate == pytest.approx(exact, rel=0.35)
    assert spearmanr(list(estimate.values()), list(exact.values())).statistic > 0.9


@pytest.mark.parametrize("to_zero", [False, True])
def test_fisher_in_one_pass_equals_its_definition_with_the_mean_known(to_zero):
    with reading(tiny_model("gpt2")) as tokenizing:
        ranker = Ranker(tokenizing.hooked, short_examples(tokenizing, range(40, 280, 20)), 0, to_zero)
        task, means, expected, predictions = ranker.task, ranker.replacements(), torch.zeros(2, 4), 0
        assert len(ranker.batches) > 1
        for batch, generator in sharded_batches(ranker.batches, 0, ""):
            found, count = head_gradients(
                task, batch, partial(task.distribution.sampled_gradient, generator=generator)
            )
            predictions += count
            for layer, (z, gradient) in found.items():
                effects = (gradient * (z if to_zero else z - means[layer])).sum(-1)
                for end in range(1, effects.shape[1] + 4):
                    expected[layer.index] += effects[:, max(0, end - 4) : end].sum(1).square().sum(0) / 4
        scores = list(ranker.scores("fisher").values())
    assert scores == pytest.approx((expected / (2 * predictions)).flatten().tolist(), rel=1e-4)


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
