"""The examples, run on GPT-2 itself, against what has been published of it."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"

pytestmark = [pytest.mark.hub, pytest.mark.slow]


def test_paths_into_the_name_movers_queries_start_at_the_s_inhibition_heads():
    strongest = runpy.run_path(str(EXAMPLES / "path_patching.py"))["strongest"]
    assert {"L7H3", "L7H9", "L8H6", "L8H10"} <= set(strongest.index)


def test_the_circuits_for_indirect_objects_are_as_near_to_the_model_as_eap_igs():
    circuit = runpy.run_path(str(EXAMPLES / "circuit_quality.py"))["traced"].circuit
    assert not set(circuit.chosen_on) & set(circuit.measured_on)
    assert circuit.cmd <= 0.03
