"""What the commands that write a checkpoint have in common."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from manyheads.cli.printing import print_json, print_table, print_text
from manyheads.edit.lock import claimed
from manyheads.files.writing.atomic import check_output_folder
from manyheads.files.writing.outputs import check_outputs
from manyheads.report.outcomes import KEPT_HEADER, kept_rows
from manyheads.report.profiles import change_table, sample_rows
from manyheads.runtimes.registry import FOR_NAMES

if TYPE_CHECKING:
    from manyheads.api.edited import Edited

Output = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder for the new checkpoint.")]
Prompts = Annotated[
    Path | None,
    Option(metavar="FILE", help="Score your own task too: rows with prompt or messages, and answer."),
]
Runtime = Annotated[
    str | None,
    Option("--for", metavar="|".join(FOR_NAMES), help="Keep to shapes that this runtime can load."),
]


def run_edit(
    edit: "partial[Edited]", sources: list[str], output: Path, *, overwrite: bool, json: bool
) -> None:
    """Check the output, call `edit` with the folder for its unfinished work, save, and report."""
    check_output_folder(output, overwrite=overwrite, sources=[Path(source) for source in sources])
    check_outputs([output], [edit.keywords.get("data"), edit.keywords.get("prompts")])
    target = output.resolve()
    unfinished = target.with_name(f"{target.name}.unfinished")
    with claimed(unfinished):
        edited = edit(resume=unfinished)
        edited.save(output, overwrite=overwrite)
    if json:
        print_json(edited.to_dict())
        return
    profiles = [vars(edited.before), vars(edited.after)]
    print_table(*change_table(*profiles))
    if kept := kept_rows(edited.to_dict()):
        print_text("")
        print_table(KEPT_HEADER, kept, left=2)
    if samples := sample_rows(profiles):
        print_text("")
        print_table(("Prompt", "Before", "After"), samples, left=3)
    if edited.removed:
        print_text(f"\nRemoved: {' '.join(edited.removed)}")
    for role, heads in edited.removed_specialists.items():
        print_text(f"Among them, {role.replace('_', ' ')}: {' '.join(heads)}")
    for note in edited.notes:
        print_text(f"\n{note}")
    for warning in edited.warnings:
        print_text(f"\nWarning. {warning}", bold=True)
    loads = "with trust_remote_code=True" if edited.format == "bundled" else "with no custom code"
    print_text(f"\nSaved to {output} in the {edited.format} format; transformers loads it {loads}.")
