"""The `manyheads` command."""

import gc
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

import typer

from manyheads.cli import commands
from manyheads.cli.allocation import tune_allocation
from manyheads.cli.printing import print_to_stderr
from manyheads.errors import ManyheadsError
from manyheads.launch import is_main_process

BAD_INPUT = 2
_READER_LEFT = 1  # as with `| head`; typer and rich exit with the same
# Every launched process must run these, since the first one waits for the others to join.
_SPLIT_OVER_PROCESSES = ("rank", "prune", "share", "heal", "window")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("manyheads"))
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """See what every attention head of a transformer does, then remove heads, or share or shorten their cache."""
    if not is_main_process() and context.invoked_subcommand not in _SPLIT_OVER_PROCESSES:
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


for _module in pkgutil.iter_modules(commands.__path__):
    app.command(_module.name)(importlib.import_module(f"{commands.__name__}.{_module.name}").command)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        status = app(arguments, prog_name="manyheads", standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except ManyheadsError as error:
        message = str(error)
    except typer.TyperException as error:
        message = f"{error.format_message()} See --help."
    except BrokenPipeError:
        return _READER_LEFT
    except OSError as error:
        # Files are named by the code that opens them, so an error without a name comes from printing.
        message = f"{error.filename or 'standard output'}: {error.strerror or error}"
    print_to_stderr(f"error: {message}")
    return BAD_INPUT


def main() -> None:
    tune_allocation()
    if sys.stdout is None or not is_main_process():
        sys.stdout = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A token or an arrow that the terminal's encoding lacks is spelled out.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run()
    if status:
        # Python flushes once more as it exits, and would report a full or closed output again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    gc.freeze()  # or Python would spend a second collecting torch's objects as it exits
    sys.exit(status)
