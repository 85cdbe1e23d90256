"""The `manyheads` command."""

import importlib
import io
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import typer

from manyheads.cli import commands
from manyheads.errors import ManyheadsError
from manyheads.launch import is_main_process

BAD_INPUT = 2
_SPLIT_OVER_PROCESSES = ("rank", "prune", "share", "heal")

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
    """See what every attention head of a transformer does, remove some, and share keys and values among the rest."""
    if not is_main_process() and context.invoked_subcommand not in _SPLIT_OVER_PROCESSES:
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


for _module in pkgutil.iter_modules(commands.__path__):
    app.command(_module.name)(importlib.import_module(f"{commands.__name__}.{_module.name}").command)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        return app(arguments, prog_name="manyheads", standalone_mode=False) or 0
    except ManyheadsError as error:
        message = str(error)
    except typer.TyperException as error:
        message = f"{error.format_message()} See --help."
    print(f"error: {message}", file=sys.stderr)
    return BAD_INPUT


def main() -> None:
    with redirect_stdout(sys.stdout if is_main_process() else io.StringIO()):
        sys.exit(run())
