"""Where a circuit's nodes and edges are drawn, for the page and the figure alike. Lengths are pixels, with y downward.

Each sublayer has a row, from the embedding at the bottom to the logits at the top. An edge goes round every node
between its ends, since one that passed behind a node would seem to pass through it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

Point = tuple[float, float]

NODE_WIDTH, NODE_HEIGHT = 50, 20
NARROW, WIDE = 380, 760  # for a phone or a column of a paper, and for a screen
_ROW_HEIGHT = 46
_GAP = 24  # at least, between the nodes of a row
_CLEARANCE = 5  # at least, between an edge and a node that it passes
_PORTS = {"q": -0.28, "k": 0.0, "v": 0.28, None: 0.0}  # where an edge enters, in node widths from the middle


@dataclass(frozen=True)
class Layout:
    width: int
    height: int
    nodes: dict[str, Point]  # their centres, from the top down
    routes: list[list[Point]]  # each edge's corners, from its source to its target


def lay_out(edges: Sequence[Mapping[str, Any]], width: int) -> Layout:
    """Each edge has `from`, `to` and `input`."""
    rows = _rows(edges, width)
    nodes = _centres(rows, edges, width)
    obstacles = [(nodes[row[0]][1], [nodes[node][0] for node in row]) for row in reversed(rows)]
    routes: list[list[Point]] = []
    for index, edge in enumerate(edges):
        (x, y), (to_x, to_y) = nodes[edge["from"]], nodes[edge["to"]]
        start = x, y - NODE_HEIGHT / 2
        end = to_x + NODE_WIDTH * _PORTS[edge["input"]], to_y + NODE_HEIGHT / 2
        # Edges that pass the same node take different lanes.
        lane = _CLEARANCE + 1 + 3 * (index % 3)
        corners = _detours(start, end, [row for row in obstacles if to_y < row[0] < y], lane)
        routes.append([(round(across), round(down)) for across, down in (start, *corners, end)])
    return Layout(width, _ROW_HEIGHT * len(rows), nodes, routes)


def _depth(node: str) -> float:
    """A number that grows in the order in which the nodes run. The heads of a layer share one."""
    if node in ("embed", "logits"):
        return -1 if node == "embed" else float("inf")
    return int(re.findall(r"\d+", node)[0]) + 0.5 * node.startswith("MLP")


def _rows(edges: Sequence[Mapping[str, Any]], width: int) -> list[list[str]]:
    """From the top down. A layer with more heads than fit is folded."""
    names = {"embed", "logits", *(edge[end] for edge in edges for end in ("from", "to"))}
    most = width // (NODE_WIDTH + _GAP)
    rows = []
    for _, group in groupby(sorted(names, key=lambda node: (-_depth(node), len(node), node)), _depth):
        nodes = list(group)
        folds = -(-len(nodes) // most)
        rows += [nodes[fold::folds] for fold in range(folds)]
    return rows


def _centres(rows: list[list[str]], edges: Sequence[Mapping[str, Any]], width: int) -> dict[str, Point]:
    """Each row is sorted a few times by where its nodes' neighbours are, which uncrosses many edges."""
    neighbours = defaultdict(list)
    for edge in edges:
        neighbours[edge["from"]].append(edge["to"])
        neighbours[edge["to"]].append(edge["from"])
    centres = {node: (width / 2, 0.0) for row in rows for node in row}
    for _ in range(3):
        for level, row in enumerate(rows):
            slot = width / len(row)
            # Rows are staggered by the golden ratio, so that few edges need a detour.
            stagger = 0 if level in (0, len(rows) - 1) else (level * 0.382 % 1 - 0.5) * 0.8
            ordered = sorted(
                row, key=lambda node: fmean([centres[other][0] for other in neighbours[node]] or [0])
            )
            for index, node in enumerate(ordered):
                x = slot * (index + 0.5) + stagger * (slot - NODE_WIDTH - _GAP)
                centres[node] = round(x), _ROW_HEIGHT * (level + 0.5)
    return centres


def _detours(start: Point, end: Point, rows: list[tuple[float, list[float]]], lane: int) -> list[Point]:
    """The corners that take a line upward past these rows, each of which is a height and the x of its nodes."""
    slope = (end[0] - start[0]) / (end[1] - start[1])
    half_height = NODE_HEIGHT / 2 + _CLEARANCE
    for index, (y, xs) in enumerate(rows):
        crossing = start[0] + slope * (y - start[1])
        nearest = min(xs, key=lambda x: abs(x - crossing))
        if abs(nearest - crossing) < NODE_WIDTH / 2 + _CLEARANCE + abs(slope) * half_height:
            reach = NODE_WIDTH / 2 + lane
            x = max(crossing, nearest + reach) if crossing > nearest else min(crossing, nearest - reach)
            below, above = (x, y + half_height), (x, y - half_height)
            before, after = (
                _detours(start, below, rows[:index], lane),
                _detours(above, end, rows[index + 1 :], lane),
            )
            return [*before, below, above, *after]
    return []
