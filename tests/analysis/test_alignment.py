import pytest
import torch

from manyheads.analysis.roles.alignment import attention_on_best_path
from manyheads.evaluation.word_errors import edit_distance


def test_only_attention_that_moves_forward_scores():
    forward = torch.eye(400)[10::20]
    resting = torch.eye(400)[[0] * 20]
    even = torch.full((20, 400), 1 / 400)
    scores = attention_on_best_path(torch.stack([forward, forward.flip(0), resting, even])) / 20
    assert scores[0] == pytest.approx(0.95)
    assert (scores[1:] < 0.06).all()


@pytest.mark.parametrize(
    ("expected", "found", "edits"), [("kitten", "sitting", 3), ("abc", "", 3), ("", "ab", 2)]
)
def test_edit_distance(expected, found, edits):
    assert edit_distance(expected, found) == edits
