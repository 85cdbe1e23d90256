import pytest
import torch

from manyheads.edit.calibration.additions import RecallExample
from manyheads.edit.fit import shortlist as shortlists
from manyheads.edit.fit.distillation import _backward
from manyheads.edit.fit.shortlist import Shortlist, can_shortlist, token_likelihoods
from manyheads.evaluation.task import Task
from manyheads.models.hooks.replay import Replay

from support.tiny import DECODERS, tiny_hooked


@pytest.fixture(autouse=True)
def short_lists(monkeypatch):
    """A tiny model's vocabulary is smaller than any real list."""
    monkeypatch.setattr(shortlists, "_FEWEST_LISTED", 1)


def needle_batch(hooked):
    ids = torch.randint(3, 500, (20,), generator=torch.Generator().manual_seed(0)).tolist()
    [batch] = hooked.batches(Task(hooked).with_targets([RecallExample(ids, answers=[11, 12])], 0))
    return batch


@pytest.mark.parametrize("family", DECODERS)
def test_a_model_gives_its_own_logits_for_the_listed_tokens_and_all_of_them_afterwards(family):
    with tiny_hooked(family) as hooked, torch.no_grad():
        batch = needle_batch(hooked)
        assert can_shortlist(hooked, batch)
        logits = Task(hooked).outputs(batch)
        shortlist = Shortlist.drawn(token_likelihoods(logits), batch, seed=0)

        with shortlist.unembedding(hooked):
            listed = Task(hooked).outputs(batch)

        torch.testing.assert_close(listed, logits[:, shortlist.tokens])
        assert torch.equal(Task(hooked).outputs(batch), logits)
        text = batch.ids[0].tolist()
        assert shortlist.tokens[shortlist.columns(text)].tolist() == text


def test_the_listed_tokens_stand_for_the_probability_of_all():
    with tiny_hooked("llama") as hooked:
        batch = needle_batch(hooked)
    logits = 2 * torch.randn(19, 5000, generator=torch.Generator().manual_seed(0))
    probabilities = logits.softmax(-1)
    drawn = [Shortlist.drawn(token_likelihoods(logits), batch, seed) for seed in range(200)]

    weighted = sum(probabilities[:, each.tokens] @ each.offsets.exp() for each in drawn) / len(drawn)

    assert probabilities[:, drawn[0].tokens].sum(1).mean() < 0.5
    torch.testing.assert_close(weighted, torch.ones(19), atol=0.05, rtol=0)


def test_gradients_on_shortlists_average_to_the_gradient_on_the_whole_vocabulary():
    with tiny_hooked("llama") as intact, tiny_hooked("llama") as edited, torch.no_grad():
        weight = edited.layers[0].out.weight
        weight /= 2
        weight.requires_grad_(True)
        teacher = Replay(intact, needle_batch(intact)).completed()
        likelihoods = token_likelihoods(Task(intact).outputs(teacher.batch))
        _backward(Task(edited), teacher, None, needle_weight=3)
        exact, weight.grad = weight.grad, None

        for seed in range(40):
            _backward(
                Task(edited), teacher, Shortlist.drawn(likelihoods, teacher.batch, seed), needle_weight=3
            )

        assert (weight.grad / 40 - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("family", ["bert", "bart"])
def test_only_causal_models_are_shortlisted(family):
    with tiny_hooked(family) as hooked:
        assert not can_shortlist(hooked, needle_batch(hooked))
