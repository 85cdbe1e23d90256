"""Every public name, argument, flag and JSON key, one a line."""

import inspect
from dataclasses import is_dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import typer

import manyheads
from manyheads.cli.app import app

from support.tiny import prose, tiny_model, tiny_tokenizer

_KEYED_BY_DATA = ("syntax", "likeness", ".windows", "withheld")


def _arguments(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        spot = "" if parameter.kind == parameter.KEYWORD_ONLY else f" at {place}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"python {name}({parameter.name}{default}){spot}"


def _members(name, value):
    """The public attributes of a result, and those of the results inside it."""
    inherited = torch.nn.Module() if isinstance(value, torch.nn.Module) else ()
    for member in dir(value):
        if member.startswith("_") or hasattr(inherited, member):
            continue
        yield f"python {name}.{member}"
        found = getattr(value, member)
        if inspect.ismethod(found):
            yield from _arguments(f"{name}.{member}", found)
        elif isinstance(found, list | dict) and found:
            found = next(iter(found.values() if isinstance(found, dict) else found))
        if is_dataclass(found) and type(found).__module__.startswith("manyheads"):
            yield from _members(f"{name}.{member}", found)


def _keys(path, value):
    if isinstance(value, list):
        for each in value:
            yield from _keys(path, each)
    elif isinstance(value, dict):
        for key, each in value.items():
            inner = f"{path}.{'*' if path.endswith(_KEYED_BY_DATA) else key}"
            yield f"json {inner}"
            yield from _keys(inner, each)


def _results(scratch):
    model, given = tiny_model("gpt2"), {"tokenizer": tiny_tokenizer()}
    text = given | {"data": prose(), "tokens": 128, "context": 32}
    prompts = [{"prompt": "It was in the", "answer": " a", "wrong": " the", "corrupt": "It was of the"}]
    shared = manyheads.share(model, kv_heads=2, fit="none", **text)
    return {
        "inspect": manyheads.inspect(model, rank="michel", prompts=prompts, **text),
        "rank": manyheads.rank(model, curve=True, **text),
        "circuits": manyheads.circuits(model, **text),
        "trace": manyheads.trace(model, prompts=prompts * 4, edges=True, by_position=True, **given),
        "prune": manyheads.prune(model, remove_heads="L0H0", fit="none", **text),
        "share": shared,
        "heal": manyheads.heal(shared.model, teacher=model, steps=1, **text),
        "compare": manyheads.compare(model, shared, **text),
        "window": manyheads.window(model, cache="60%", **text | {"context": 64}),
        "examples": manyheads.examples(model, head="L1H1", **text),
        "export": manyheads.export(tiny_model("llama"), scratch / "model.gguf", to="gguf", **given),
        "calc": manyheads.calc(d_model=64, heads=4, memory="1GiB"),
        "train": manyheads.train("induction", steps=1),
    }


def surface():
    lines = set()
    for prefix, module in (("", manyheads), ("nn.", manyheads.nn)):
        for name in module.__all__:
            lines.add(f"python {prefix}{name}")
            value = getattr(module, name)
            if not inspect.isclass(value) or name in ("KVCache", "MultiHeadAttention", "RoleCallback"):
                lines.update(_arguments(prefix + name, value))
    layer = manyheads.nn.MultiHeadAttention(8, 2)
    cache = manyheads.nn.KVCache()
    output = layer(torch.zeros(1, 1, 8), cache=cache, return_heads=True)
    lines.update(_arguments("nn.MultiHeadAttention.forward", layer.forward))
    for value in (layer, cache, output):
        lines.update(_members(f"nn.{type(value).__name__}", value))
    lines.update(("python RoleCallback.attach", "python RoleCallback.history"))
    with TemporaryDirectory() as scratch:
        results = _results(Path(scratch))
    for verb, result in results.items():
        lines.update(_members(type(result).__name__, result), _keys(verb, result.to_dict()))
    for verb, command in typer.main.get_command(app).commands.items():
        lines.update(f"command {verb} {flag}" for parameter in command.params for flag in parameter.opts)
    return lines
