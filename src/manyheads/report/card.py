"""The model card of an edited checkpoint."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from manyheads.report.outcomes import CURVE_TITLE, KEPT_HEADER, curve_image, kept_rows
from manyheads.report.profiles import change_table, sample_rows
from manyheads.runtimes.transformers.record_names import public_name

_IMAGE = "edit-{}.png"
_BUNDLED_NOTE = (
    "No stock config can describe its attention, so `modeling_manyheads.py` and the other Python files in this folder "
    "adapt the stock model. They need torch and transformers, and not manyheads."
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
        f"# {_code(public_name(record['source']))} with edited attention",
        "Made with manyheads. The licence and the limits of the original model apply.",
        f"```python\nfrom transformers import {auto_class}, {reader_class}\n\n"
        f"model = {auto_class}.from_pretrained(folder{trust})\n"
        f"{reader} = {reader_class}.from_pretrained(folder{trust})\n```",
        _BUNDLED_NOTE if bundled else "It is a stock checkpoint, and needs no custom code.",
    ]
    for step, edit in enumerate(record["edits"], 1):
        settings = dict(edit["settings"])
        if "teacher" in settings:  # an earlier release recorded its whole path
            settings["teacher"] = public_name(settings["teacher"])
        parts += [
            f"## Edit {step}: {_code(edit['command'])}",
            f"Settings: {_code(json.dumps(settings, ensure_ascii=False))}",
            *_data(edit),
            _table(*change_table(edit["before"], edit["after"])),
            *([_table(KEPT_HEADER, kept_rows(edit))] if edit.get("windows") else []),
            *([f"![{CURVE_TITLE}]({_IMAGE.format(step)})"] if edit.get("curve") else []),
            *(f"**Warning:** {_code(warning)}" for warning in edit["warnings"]),
            *_samples(edit),
        ]
    parts.append(
        "A figure after ±, or a range in brackets, is the sampling error at 95% confidence. The `manyheads` entry of "
        "`config.json` lists every head that remains, by its original number, with what it keeps."
    )
    return "\n\n".join(parts) + "\n"


def _data(edit: Mapping[str, Any]) -> list[str]:
    """What the edit was calibrated and scored on. An earlier release did not record that."""
    if "data" not in edit:
        return []
    calibrated = "fit_settings" in edit
    if edit["data"] is None:
        calibration = (
            "The model wrote its own calibration text." if calibrated else "It needed no calibration."
        )
        scored = (
            " The figures are measured on manyheads' built-in prose." if edit["after"].get("context") else ""
        )
        return [calibration + scored]
    source = ", ".join(map(_code, edit["data"])) or "data that was given in Python"
    if not calibrated:
        return [f"It needed no calibration. The figures are measured on {source}."]
    return [
        f"It was calibrated on {edit['settings'].get('tokens', 0):,} tokens of {source}, and on what manyheads adds "
        "to them. The figures are measured on other parts of that data."
    ]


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
