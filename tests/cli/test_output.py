"""Standard output that is full, closed, or narrower than Unicode."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from manyheads.cli.printing import print_table, print_text

CALC = [sys.executable, "-m", "manyheads", "calc", "--d-model=64", "--heads=4"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/full")


@pytest.mark.parametrize("flags", [[], ["--json"], ["--help"]])
def test_a_full_output_gives_one_error(flags):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*CALC, *flags], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "error: standard output: No space left on device\n")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reader_that_has_left_ends_the_command_quietly(flags):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*CALC, *flags], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, "")


def test_a_closed_output_is_no_fault():
    done = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *CALC], stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_characters_that_the_terminal_lacks_are_spelled_out():
    script = (
        "from manyheads.cli import app, printing;"
        "app.run = lambda: printing.print_table(['a', 'b'], [['L0H1 \\u2192 L1H2', '\\u6771']]);"
        "app.main()"
    )
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert rb"L0H1 \u2192 L1H2" in done.stdout


def test_escape_codes_in_text_do_not_reach_the_terminal(cli, capsys):
    print_text("[red]a\x1b[2J\nb")
    print_table(["\x1b]0;title\x07"], [["\x1b[31m"]])
    printed = capsys.readouterr().out + cli("calc", "no\x1b[2Jsuch/config.json/x/y").error
    assert "\x1b" not in printed
    assert "[red]a⟨U+001B⟩[2J\nb" in printed


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["prune", "--help"],
        CALC[3:],
        ["inspect", "model", "--no-such-flag"],
    ],
    ids=" ".join,
)
def test_quick_commands_do_not_import_torch(arguments, tmp_path):
    script = (
        "import sys; from manyheads.cli.app import run; run(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path).returncode == 0
