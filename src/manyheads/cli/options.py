"""The arguments that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="A Hub name or a local folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Equal seeds give equal results.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output folder that manyheads wrote.")]
NoBos = Annotated[bool, Option("--no-bos", help="Start probes, prompts and shown text without a BOS token.")]

_DATA = "Your text"
Data = Annotated[
    list[Path] | None,
    Option(
        help="A text, table, chat, image or sound file, a folder, hf:owner/name, or -.", rich_help_panel=_DATA
    ),
]
Column = Annotated[str | None, Option(help="The field that holds the text.", rich_help_panel=_DATA)]
PairColumn = Annotated[str | None, Option(help="The field with a pair's second text.", rich_help_panel=_DATA)]
TargetColumn = Annotated[str | None, Option(help="The field with the decoder's text.", rich_help_panel=_DATA)]
LabelColumn = Annotated[str | None, Option(help="The field that holds the label.", rich_help_panel=_DATA)]
Tokens = Annotated[
    str | None,
    Option(
        metavar="N", help="Use this many tokens, evenly over the input: 4096, 32k.", rich_help_panel=_DATA
    ),
]
Context = Annotated[str | None, Option(metavar="N", help="Tokens in one passage.", rich_help_panel=_DATA)]
Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The files' encoding, if it is detected wrongly: cp1250.", rich_help_panel=_DATA
    ),
]

_LOADING = "Loading"
Revision = Annotated[
    str | None, Option(metavar="REF", help="A branch, tag or commit on the Hub.", rich_help_panel=_LOADING)
]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, mps.", rich_help_panel=_LOADING)]
Dtype = Annotated[str, Option(help="Compute in auto, fp32, bf16 or fp16.", rich_help_panel=_LOADING)]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the checkpoint run its own code.", rich_help_panel=_LOADING)
]

Command = Callable[..., None]

# Flags that a command hands to its verb as they are: the keyword, and its type and default.
_PASSED_ON = {
    "data": (Data, None),
    "column": (Column, None),
    "pair_column": (PairColumn, None),
    "target_column": (TargetColumn, None),
    "label_column": (LabelColumn, None),
    "tokens": (Tokens, None),
    "context": (Context, None),
    "encoding": (Encoding, None),
    "revision": (Revision, None),
    "device": (Device, "auto"),
    "dtype": (Dtype, "auto"),
    "trust_remote_code": (TrustRemoteCode, False),
    "seed": (Seed, 0),
}


def with_shared_flags(*, without: str | None = None) -> Callable[[Command], Command]:
    """Give a command the flags for text, loading and the seed. They arrive in its last parameter, `**shared`."""

    def extend(command: Any) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for name, (annotation, default) in _PASSED_ON.items()
            if name != without
        ]
        command.__signature__ = inspect.Signature([*own, *shared])
        command.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
        return command

    return extend
