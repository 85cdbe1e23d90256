import pytest
import torch

from manyheads.models.generation import greedy_continuations, read

from support.tiny import tiny_hooked


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_reading_on_from_the_cache_equals_one_pass(family):
    ids = torch.arange(10, 34).view(2, 12)
    with tiny_hooked(family) as hooked:
        expected = hooked.model(ids).logits
        reading = read(hooked, ids[:, :8])
        torch.testing.assert_close(reading.logits, expected[:, 7])
        reading.fork().feed(ids[:, :3])
        torch.testing.assert_close(reading.feed(ids[:, 8:]), expected[:, 8:])


@pytest.mark.parametrize("family", ["gpt2", "opt", "gemma2"])
def test_prompts_of_unequal_lengths_continue_as_each_does_alone(family):
    prompts = [[7, 8, 9], [30, 41, 52, 63, 74, 85, 96]]
    with tiny_hooked(family) as hooked:
        alone = [
            hooked.model.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :] for ids in prompts
        ]
        assert greedy_continuations(hooked, prompts, 6) == [row.tolist() for row in alone]
