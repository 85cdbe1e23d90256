import pytest
import torch

from manyheads.analysis import reduction


@pytest.fixture
def scripted(monkeypatch):
    """Make every head look at the key that `choose(ids, query)` names, so that its scores are known."""

    def script(choose):
        def view(layer, batch, pattern, visible):
            pattern = torch.zeros_like(pattern)
            for row, example in enumerate(batch.examples):
                for query in range(len(example)):
                    pattern[row, :, query, choose(list(example.ids), query)] = 1
            return real_view(layer, batch, pattern, visible)

        monkeypatch.setattr(reduction, "PatternView", view)

    real_view = reduction.PatternView
    return script
