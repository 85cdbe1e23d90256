"""`calc --device-memory` in words and tables: does it fit, and what would."""

from manyheads.calculator.summary import Section
from manyheads.runtimes.serving import Serving
from manyheads.units import format_bytes

_FORMS = {"gguf": "as stored", "quantised": "as stored", "bf16": "in 16 bits"}


def verdict(serving: Serving) -> str:
    spare = serving.room - serving.costs.held_bytes
    if serving.fits:
        return f"It fits, with {format_bytes(spare)} to spare."
    if any(option.fits for option in serving.options()):
        return f"It does not fit: it needs {format_bytes(-spare)} more."
    memory = format_bytes(serving.memory)
    left = "more than" if serving.room < 0 else "which leaves too little for a cache in"
    return (
        f"Nothing fits: the weights alone take {format_bytes(serving.weights.bytes)}, {left} {memory}. Take "
        "smaller --weights, a smaller model or a larger device."
    )


def serving_sections(serving: Serving) -> list[Section]:
    weights, load = serving.weights, serving.costs.workload
    sizes = {
        f"Weights, {_FORMS.get(weights.type, weights.type)}": weights.bytes,
        f"Cache, {load.dtype}": serving.costs.held_bytes,
        "Together": weights.bytes + serving.costs.held_bytes,
    }
    asked = Section(
        f"On a device of {format_bytes(serving.memory)}, at context {load.context:,}, batch {load.batch:,}",
        ["Memory", "About", "Exactly"],
        [[name, format_bytes(size), f"{size:,}"] for name, size in sizes.items()],
        verdict(serving),
    )
    options = serving.options()
    if not any(option.fits for option in options):
        return [asked]
    rows = [
        [
            option.name,
            format_bytes(option.cache_bytes),
            format_bytes(weights.bytes + option.cache_bytes),
            "yes" if option.fits else "no",
        ]
        for option in options
    ]
    caption = (
        "A runtime also needs room for activations and its own buffers, which is not counted. Leave it about a "
        "tenth of the device."
    )
    commands = [(option.name, option.command) for option in options if option.fits and option.command]
    return [
        asked,
        Section("What would fit", ["Option", "Cache", "Together", "Fits"], rows, caption, commands),
    ]
