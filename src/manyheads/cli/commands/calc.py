"""`manyheads calc`."""

import shutil
import textwrap
from typing import Annotated

from typer import Argument, Option

from manyheads.cli import options
from manyheads.cli.printing import print_json, print_table, print_text

_SHAPE = "The shape, or changes to MODEL's"
_LOAD = "The workload"


def _number(text: str, panel: str) -> object:
    return Option(metavar="N", help=text, rich_help_panel=panel)


def command(
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A Hub name, a local folder, a config.json or a GGUF file."),
    ] = None,
    d_model: Annotated[str | None, _number("The model's width.", _SHAPE)] = None,
    heads: Annotated[str | None, _number("Query heads in a layer.", _SHAPE)] = None,
    kv_heads: Annotated[str | None, _number("KV heads in a layer, if fewer.", _SHAPE)] = None,
    d_head: Annotated[str | None, _number("A head's width, if not d_model / heads.", _SHAPE)] = None,
    layers: Annotated[str | None, _number("Attention layers, if more than one.", _SHAPE)] = None,
    context: Annotated[
        str | None, _number("Tokens in a sequence: 4096, 32k. By default the model's most, or 4096.", _LOAD)
    ] = None,
    source_context: Annotated[str | None, _number("Tokens that cross-attention reads.", _LOAD)] = None,
    batch: Annotated[str, _number("Sequences at once.", _LOAD)] = "1",
    dtype: Annotated[
        str,
        Option(
            help="The cache's: fp32, bf16, fp16, fp8, int8, fp4, int4, q8_0 or q4_0.", rich_help_panel=_LOAD
        ),
    ] = "bf16",
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Say what fits in this cache: 24GiB.", rich_help_panel=_LOAD)
    ] = None,
    device_memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Count all weights too, and say what fits on this device: 16GiB.",
            rich_help_panel=_LOAD,
        ),
    ] = None,
    weights: Annotated[
        str | None,
        Option(
            help="The weights' form: bf16, fp8, q8_0, q4_k_m or int4. By default bf16, or as quantised.",
            rich_help_panel=_LOAD,
        ),
    ] = None,
    revision: options.Revision = None,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Work out attention's shapes, parameters, FLOPs and cache, without loading weights."""
    from manyheads.api.calc import calc

    result = calc(
        model,
        d_model=d_model,
        heads=heads,
        kv_heads=kv_heads,
        d_head=d_head,
        layers=layers,
        context=context,
        source_context=source_context,
        batch=batch,
        dtype=dtype,
        memory=memory,
        device_memory=device_memory,
        weights=weights,
        revision=revision,
        encoding=encoding,
    )
    if as_json:
        print_json(result.to_dict())
        return
    for number, section in enumerate(result._sections()):
        print_text(f"\n{section.title}" if number else section.title, bold=True)
        print_table(section.header, section.rows)
        if section.caption:
            _print_wrapped(section.caption)
        for name, line in section.commands:
            print_text(f"\n{name}:\n  {line}")
    for remark in result._remarks():
        print_text("")
        _print_wrapped(remark)


def _print_wrapped(text: str) -> None:
    print_text(textwrap.fill(text, min(shutil.get_terminal_size().columns, 80)))
