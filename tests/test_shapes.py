import pytest
import torch
from jaxtyping import TypeCheckError

from manyheads.edit.fit.ridge import Regression


def test_shape_annotations_are_checked_while_the_tests_run():
    with pytest.raises(TypeCheckError, match="rows"):
        Regression().add(torch.ones(3, 2), torch.ones(4, 2))
