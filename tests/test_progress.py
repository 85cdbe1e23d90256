import sys
import warnings

import rich.console

from manyheads.progress import track


def test_a_terminal_gets_one_bar_for_nested_loops(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert [list(track("ab", "Inner")) for _ in track(range(2), "Outer")] == [["a", "b"]] * 2
    printed = capsys.readouterr()
    assert "Outer" in printed.err
    assert "Inner" not in printed.err
    assert not printed.out


def test_a_notebook_without_widgets_gets_no_bar_and_no_warning(monkeypatch, capsys):
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with warnings.catch_warnings(action="error"):
        assert list(track(range(3), "Counting")) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")
