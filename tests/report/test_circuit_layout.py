from itertools import pairwise
from random import Random

import numpy as np
import pytest

from manyheads.report.circuit_layout import NARROW, NODE_HEIGHT, NODE_WIDTH, WIDE, lay_out


def random_edges(rng):
    sublayers = [["embed"]]
    for layer in range(rng.randint(1, 12)):
        sublayers += [[f"L{layer}H{head}" for head in range(12)], [f"MLP{layer}"]]
    sublayers.append(["logits"])
    edges = []
    for _ in range(rng.choice([5, 40, 300])):
        source, target = (
            rng.choice(sublayers[index]) for index in sorted(rng.sample(range(len(sublayers)), 2))
        )
        edges.append({"from": source, "to": target, "input": rng.choice("qkv") if "H" in target else None})
    return edges


@pytest.mark.parametrize("width", [NARROW, WIDE])
@pytest.mark.parametrize("seed", range(8))
def test_an_edge_runs_upward_between_its_ends_and_passes_behind_no_node(seed, width):
    edges = random_edges(Random(seed))
    layout = lay_out(edges, width)
    centres = np.array(list(layout.nodes.values()))
    size = np.array([NODE_WIDTH, NODE_HEIGHT])
    assert (np.abs(centres[:, None] - centres) < size).all(-1).sum() == len(centres)
    for edge, route in zip(edges, layout.routes, strict=True):
        for point, node in ((route[0], edge["from"]), (route[-1], edge["to"])):
            assert (np.abs(np.subtract(point, layout.nodes[node])) <= size / 2).all()
        assert all(end[1] < start[1] for start, end in pairwise(route))
        points = np.concatenate([np.linspace(start, end, 60) for start, end in pairwise(route)])
        assert not (np.abs(points[:, None] - centres) < size / 2 - 0.01).all(-1).any()
        assert 0 <= points[:, 0].min() <= points[:, 0].max() <= width
