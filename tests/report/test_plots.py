"""`plot()` and `to_frame()` hold the same numbers as the JSON."""

import csv

import numpy as np
import pytest

import manyheads
from manyheads import ManyheadsError
from manyheads.report.plots.figures import draw_bars, grid_map, head_map, new_figure, png_of

from support.hand_built import hand_built
from support.tiny import tiny_model, tiny_tokenizer


def drawn(figure, panel=0):
    return figure.axes[panel].images[0].get_array().filled(np.nan)


@pytest.fixture(scope="module")
def census():
    return manyheads.inspect(hand_built(), tokenizer=tiny_tokenizer(), tokens=64)


def test_a_census_plots_a_role_and_marks_its_heads(census):
    figure = census.plot("induction")
    axes, colour_bar = figure.axes
    assert drawn(figure).flatten().tolist() == [head.scores["induction"] for head in census.heads]
    assert (axes.get_xlabel(), axes.get_ylabel(), colour_bar.get_ylabel()) == (
        "Head",
        "Layer",
        "Induction score",
    )
    assert axes.collections[0].get_offsets().tolist() == [[0, 1]]
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert drawn(census.plot()).flatten().tolist() == [head.importance for head in census.heads]
    with pytest.raises(ManyheadsError, match=r"no 'next_token' to plot; it has importance, previous_token"):
        census.plot("next_token")


def test_a_census_frame_is_its_csv_with_each_heads_place(census, tmp_path):
    frame = census.to_frame()
    assert frame.loc["L1H0", ["id", "layer", "head"]].tolist() == ["L1H0", 1, 0]
    census.save_csv(tmp_path / "heads.csv")
    with (tmp_path / "heads.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert list(frame.drop(columns=["layer", "head"])) == list(rows[0])
    assert frame["induction"].tolist() == [float(row["induction"]) for row in rows]


def test_rankings_and_circuits_are_frames_and_plots():
    ranking = manyheads.rank(tiny_model("t5"), tokenizer=tiny_tokenizer("t5"), method="ov-norm")
    frame = ranking.to_frame()
    assert frame["rank"].tolist() == list(range(1, 25))
    assert frame.loc["cross.L1H2", "stack"] == "cross"
    figure = ranking.plot()
    panel = [axes.get_title() for axes in figure.axes].index("Cross-attention")
    assert drawn(figure, panel)[1, 2] == ranking["cross.L1H2"].importance
    with pytest.raises(ManyheadsError, match="curve=True"):
        ranking.plot("curve")

    found = manyheads.circuits(hand_built(), tokenizer=tiny_tokenizer(), tokens=64)
    assert found.to_frame().loc["L1H0", "k_reads"] == "L0H0"
    assert drawn(found.plot("k", head="L1H0")).argmax() == 0
    assert drawn(found.plot("ov_copying"))[1, 0] == found["L1H0"].ov_copying
    with pytest.raises(ManyheadsError, match="no earlier head"):
        found.plot("k", head="L0H0")


def test_a_calculation_has_a_row_and_a_bar_for_each_design():
    result = manyheads.calc(d_model=64, heads=4)
    caches = [design["cache_bytes"] for design in result.to_dict()["designs"]]
    assert result.to_frame()["cache_bytes"].tolist() == caches
    assert [bar.get_width() * 2**20 for bar in result.plot().axes[0].patches] == caches


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("values", [[0.0, 0.0], [None, None], [2.0, 2.0], [-1.0, None], [0.0, 3.0]])
def test_a_map_draws_any_values_and_leaves_gaps_for_missing_heads(values, log):
    figure = head_map(dict(zip(["L0H0", "L1H2"], values, strict=True)), "Score", "Title", log=log)
    assert np.isnan(drawn(figure)).sum() == 4 + values.count(None)
    assert png_of(figure)


def test_users_text_is_never_read_as_latex():
    broken = r"$\frac$ and $x^$"
    figure, [axes] = new_figure(broken)
    draw_bars(axes, [broken], [1.0], "Value")
    assert png_of(figure)
    assert png_of(grid_map([[1.0]], [broken], [broken], "Value", broken))
