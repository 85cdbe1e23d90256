"""Every kind of figure, with as much in it as a real model gives, can be read in one column of a paper."""

from itertools import combinations
from random import Random

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

import manyheads
from manyheads.report.plots.cache_curve import cache_curve_plot
from manyheads.report.plots.circuit import circuit_plot
from manyheads.report.plots.comparison import comparison_plot
from manyheads.report.plots.curve import curve_plot
from manyheads.report.plots.figures import grid_map, head_map
from manyheads.report.plots.training import training_plot

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARES = [0.0, 0.2, 0.4, 0.6]


def by_head(layers, heads, stacks=("",)):
    rng = Random(0)
    names = [
        f"{stack}L{layer}H{head}" for stack in stacks for layer in range(layers) for head in range(heads)
    ]
    return {name: rng.random() ** 6 for name in names}


def quality(share):
    return dict.fromkeys(("accuracy", "agreement", "divergence")) | {
        "perplexity": 30 + 900 * share,
        "copying": 1 - share,
    }


def run(heads):
    history = [{"step": 500 * step, "loss": 4 - step / heads, "induction": step / 5} for step in range(5)]
    return {"heads": heads, "kv_heads": 1, "jump": 100 * heads, "history": history}


FIGURES = {
    "deep": lambda: head_map(by_head(80, 64), "Importance (nats a prediction)", MODEL, log=True),
    "marked": lambda: head_map(
        by_head(30, 9), "Induction score", MODEL, marked=["L3H3"], marked_label="Has the role"
    ),
    "stacks": lambda: head_map(
        by_head(6, 8, ("enc.", "dec.", "cross.")), "Patch effect (logit difference)", MODEL
    ),
    "grid": lambda: grid_map([range(18)] * 20, ["L10H10"] * 20, ["John|Mary|…"] * 18, "Patch effect", MODEL),
    "curve": lambda: curve_plot(
        MODEL,
        "michel",
        [{"share": share, "masked": quality(share), "pruned": quality(share / 2)} for share in SHARES],
    ),
    "cache": lambda: cache_curve_plot(
        [
            {
                "name": name,
                "cache": 0.1 + share,
                "divergence": 10 ** (-5 * share) / len(name),
                "chosen": share == 0.2,
            }
            for name in ("window", "An ordinary 8-bit cache", "An ordinary 4-bit cache")
            for share in SHARES
        ],
        2048,
    ),
    "comparison": lambda: comparison_plot(
        [
            {"model": name, "perplexity": 123.4, "needles": 0.9, "errors": {"needles": 0.05}}
            for name in (MODEL, "cut")
        ],
        {"perplexity": "Perplexity", "needles": "Needles recalled"},
    ),
    "training": lambda: training_plot(
        "Induction", [run(heads) for heads in (2, 4, 8)], ["loss", "induction"]
    ),
    "calc": lambda: manyheads.calc(d_model=4096, heads=32, layers=32).plot(),
    "circuit": lambda: circuit_plot(
        [{"from": "embed", "to": f"L10H{head}", "input": "q", "score": 1 - head / 6} for head in range(12)],
        MODEL,
    ),
}


def drawn_texts(figure, monkeypatch):
    """A figure also holds texts that it never draws, such as the ticks beyond an axis."""
    texts, draw = set(), Text.draw
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    monkeypatch.setattr(Text, "draw", lambda text, renderer: (texts.add(text), draw(text, renderer)))
    figure.set_layout_engine("none")
    canvas.draw()
    return [text for text in texts if text.get_visible() and text.get_text()]


@pytest.mark.parametrize("name", FIGURES)
def test_all_lettering_is_large_enough_inside_the_figure_and_apart(name, monkeypatch):
    figure = FIGURES[name]()
    texts = drawn_texts(figure, monkeypatch)
    boxes = {text: text.get_window_extent().padded(-1) for text in texts}
    assert figure.get_figwidth() == pytest.approx(3.3)
    assert min(text.get_fontsize() for text in texts) >= 7
    assert not [
        text for text in texts if not all(figure.bbox.contains(*corner) for corner in boxes[text].corners())
    ]
    assert not [pair for pair in combinations(texts, 2) if boxes[pair[0]].overlaps(boxes[pair[1]])]
