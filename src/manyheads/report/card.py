"""The model card of an edited checkpoint."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from manyheads.report.outcomes import CURVE_TITLE, KEPT_HEADER, curve_image, kept_rows
from manyheads.report.profiles import profile_rows, sample_rows

_IMAGE = "edit-{}.png"
_BUNDLED_NOTE = (
    "No stock config can state its attention, so `modeling_manyheads.py` in this folder resizes the stock model. "
    "That file imports only torch and transformers."
)


def card_files(
    record: Mapping[str, Any], auto_class: str, checkpoint_format: str, reads_text: bool
) -> dict[str, bytes]:
    """The card and its images, by their names in the checkpoint."""
    images = {_IMAGE.format(step): curve_image(edit) for step, edit in enumerate(record["edits"], 1)}
    card = model_card(record, auto_class, checkpoint_format, reads_text)
    return {"README.md": card.encode(errors="replace")} | {name: png for name, png in images.items() if png}


def model_card(
    record: Mapping[str, Any], auto_class: str, checkpoint_format: str, reads_text: bool = True
) -> str:
    bundled = checkpoint_format == "bundled"
    trust = ", trust_remote_code=True" if bundled else ""
    reader, reader_class = ("tokenizer", "AutoTokenizer") if reads_text else ("processor", "AutoProcessor")
    parts = [
        "---\nlibrary_name: transformers\ntags:\n- manyheads\n---",
        f"# {_code(record['source'])} with edited attention",
        "Made with manyheads. The licence and the limits of the original model apply.",
        f"```python\nfrom transformers import {auto_class}, {reader_class}\n\n"
        f"model = {auto_class}.from_pretrained(folder{trust})\n"
        f"{reader} = {reader_class}.from_pretrained(folder{trust})\n```",
        _BUNDLED_NOTE if bundled else "It is a stock checkpoint, and needs no custom code.",
    ]
    for step, edit in enumerate(record["edits"], 1):
        rows = profile_rows([edit["before"], edit["after"]])
        parts += [
            f"## Edit {step}: {_code(edit['command'])}",
            f"Settings: {_code(json.dumps(edit['settings'], ensure_ascii=False))}",
            _table(["", "Before", "After"], rows),
            *([_table(KEPT_HEADER, kept_rows(edit))] if edit.get("windows") else []),
            *([f"![{CURVE_TITLE}]({_IMAGE.format(step)})"] if edit.get("curve") else []),
            *(f"**Warning:** {_code(warning)}" for warning in edit["warnings"]),
            *_samples(edit),
        ]
    parts.append(
        "Quality was measured on data kept out of the fitting, and a figure after ± is a sampling error at 95% "
        "confidence. The `manyheads` entry of `config.json` lists the original number of every head that remains."
    )
    return "\n\n".join(parts) + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    alignment = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignment, *rows])


def _samples(edit: Mapping[str, Any]) -> list[str]:
    return [
        f"Greedy text for {_code(prompt)}\n\n- Before: {_code(before)}\n- After: {_code(after)}"
        for prompt, before, after in sample_rows([edit["before"], edit["after"]])
    ]


def _code(text: str) -> str:
    """Any text as inline code, in which Markdown and HTML mean nothing."""
    text = " ".join(str(text).split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"
