import re

import pytest
from torch.utils.flop_counter import FlopCounterMode

import manyheads
from manyheads.evaluation import estimate
from manyheads.models.batch import Example

from support.tiny import tiny_hooked, tiny_model, tiny_tokenizer


def test_the_operations_of_a_token_are_those_that_torch_counts():
    with tiny_hooked("llama") as hooked, FlopCounterMode(display=False) as counter:
        hooked.outputs(hooked.batches([Example(range(3, 19))])[0])
    assert estimate._operations_a_token(hooked, 16) == pytest.approx(counter.get_total_flops() / 16, rel=0.1)


def test_a_long_job_is_announced_on_standard_error(capsys):
    with tiny_hooked("llama") as hooked:
        estimate.announce_estimate(hooked, 1e12, 16, "lower --tokens")
    printed = capsys.readouterr()
    assert not printed.out
    assert re.search(r"about [\d,]+ minutes and .*MiB of memory. For less time, lower --tokens", printed.err)


def test_a_short_job_is_not(capsys):
    manyheads.rank(tiny_model("llama"), tokenizer=tiny_tokenizer("llama"), tokens=64)
    assert "will take" not in capsys.readouterr().err
