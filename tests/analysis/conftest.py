from contextlib import ExitStack

import pytest
import torch

from manyheads.models.hooks.sites import add_hook


@pytest.fixture
def scripted():
    """`with scripted(hooked, choose)`: every head looks at the key that `choose(ids, query)` names."""

    def script(hooked, choose):
        rows = []

        def note_ids(_, __, inputs):
            lengths = inputs["attention_mask"].sum(1)
            rows[:] = [
                ids[:length].tolist() for ids, length in zip(inputs["input_ids"], lengths, strict=True)
            ]

        def replace(_, pattern):
            pattern = torch.zeros_like(pattern)
            for row, ids in enumerate(rows):
                for query in range(len(ids)):
                    pattern[row, :, query, choose(ids, query)] = 1
            return pattern

        hooks = ExitStack()
        hooks.enter_context(hooked.model.register_forward_pre_hook(note_ids, with_kwargs=True))
        hooks.enter_context(add_hook(hooked.layers, "pattern", replace))
        return hooks

    return script
