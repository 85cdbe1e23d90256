"""Models' figures side by side, as rows of text. A profile from an earlier release may lack any key."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from manyheads.evaluation.abilities.ability import Ability
from manyheads.evaluation.abilities.registry import ABILITIES
from manyheads.units import format_bytes

Profiles = Sequence[Mapping[str, Any]]
_Rows = dict[str, tuple[str, Callable[[Any], str]]]

_SIZE: _Rows = {
    "heads": ("Heads", "{:,}".format),
    "kv_heads": ("KV heads", "{:,}".format),
    "parameters": ("Parameters", "{:,}".format),
    "cache_bytes_per_token": ("Cache a token", format_bytes),
    "cross_cache_bytes_per_token": ("Cache a source token", format_bytes),
}
_QUALITY: _Rows = {
    "perplexity": ("Perplexity", "{:,.2f}".format),
    "copying": ("Copying", "{:.1%}".format),
    "accuracy": ("Accuracy", "{:.1%}".format),
    "agreement": ("Agreement", "{:.1%}".format),
    "word_error_rate": ("Word error rate", "{:.1%}".format),
    "spearman": ("Spearman", "{:.3f}".format),
    "similarity": ("Cosine to the first", "{:.3f}".format),
    "divergence": ("Divergence (nats)", lambda nats: f"{nats:.2g}" if 0 < nats < 0.01 else f"{nats:.3f}"),
}
_AT_A_LENGTH = ("perplexity", "agreement", "divergence")
_TASK: _Rows = {
    "task_prompts": ("Your prompts", "{:,}".format),
    "task_accuracy": ("Their accuracy", "{:.1%}".format),
    "task_loss": ("Their loss (nats)", "{:.3f}".format),
}
_SPEED: _Rows = {
    "prefill_tokens_per_second": ("Prefill (tokens/s)", "{:,.0f}".format),
    "decode_tokens_per_second": ("Decode (tokens/s)", "{:,.1f}".format),
}


def profile_rows(profiles: Profiles) -> list[list[str]]:
    """One row for each figure that some model has: its title, then a cell a model."""
    return [
        *_plain_rows(profiles, _SIZE),
        *_held_cache_rows(profiles),
        *_plain_rows(profiles, _QUALITY),
        *(row for ability in ABILITIES for row in _ability_rows(profiles, ability)),
        *_plain_rows([task_columns(profile) for profile in profiles], _TASK, with_zeros=True),
        *_plain_rows(profiles, _SPEED),
    ]


def change_table(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """An edit's header and rows. The change in an ability has an error of its own, mostly a much smaller one."""
    errors = after.get("change_errors") or {}
    changes = {
        ability.label(after["contexts"]): ability.show_change(
            after[ability.key] - before[ability.key], errors[ability.key]
        )
        for ability in ABILITIES
        if ability.key in errors
    }
    rows = profile_rows([before, after])
    if not changes:
        return ["", "Before", "After"], rows
    return ["", "Before", "After", "Change"], [[*row, changes.get(row[0], "")] for row in rows]


def task_columns(profile: Mapping[str, Any]) -> dict[str, Any]:
    return {f"task_{key}": value for key, value in (profile.get("task") or {}).items()}


def figure_titles(profiles: Profiles) -> dict[str, str]:
    """The key and the title of each figure that some model has."""
    titles = {key: title for key, (title, _) in (_SIZE | _QUALITY).items()}
    titles |= {
        "cache_bytes_per_token": "Cache a token (bytes)",
        "cache_bytes": "Cache after the long text (bytes)",
    }
    for ability in ABILITIES:
        sized = ability.context in ("short", "long")
        titles[ability.key] = f"{ability.title}, {ability.context} text" if sized else ability.title
    titles |= {key: title for key, (title, _) in _SPEED.items()}
    return {
        key: title
        for key, title in titles.items()
        if any(profile.get(key) is not None for profile in profiles)
    }


def sample_rows(profiles: Profiles) -> list[list[str]]:
    """One row for each prompt: the prompt, then what each model wrote, as one line of printable text."""
    written = [
        {sample["prompt"]: _one_line(sample["text"]) for sample in profile.get("samples") or []}
        for profile in profiles
    ]
    prompts = dict.fromkeys(prompt for texts in written for prompt in texts)
    return [[prompt, *(texts.get(prompt, "-") for texts in written)] for prompt in prompts]


def _plain_rows(profiles: Profiles, rows: _Rows, *, with_zeros: bool = False) -> list[list[str]]:
    def cell(profile: Mapping[str, Any], key: str) -> tuple[str, str] | None:
        if profile.get(key) is None:
            return None
        title, show = rows[key]
        length = profile.get("context") if key in _AT_A_LENGTH else None
        return f"{title} at {length:,} tokens" if length else title, show(profile[key])

    shown = [key for key in rows if with_zeros or any(profile.get(key) for profile in profiles)]
    return [row for key in shown for row in _titled_rows([cell(profile, key) for profile in profiles])]


def _held_cache_rows(profiles: Profiles) -> list[list[str]]:
    cells = [
        (f"Cache at {profile['contexts']['long']:,} tokens", format_bytes(profile["cache_bytes"]))
        if profile.get("cache_bytes")
        else None
        for profile in profiles
    ]
    return _titled_rows(cells)


def _ability_rows(profiles: Profiles, ability: Ability) -> list[list[str]]:
    def cell(profile: Mapping[str, Any]) -> tuple[str, str] | None:
        if profile.get(ability.key) is None:
            return None
        text = ability.show_with_error(profile[ability.key], profile["errors"][ability.key])
        return ability.label(profile["contexts"]), text

    return _titled_rows([cell(profile) for profile in profiles])


def _titled_rows(cells: Sequence[tuple[str, str] | None]) -> list[list[str]]:
    """Each model's figure has a title that names its context. Figures at different contexts get a row each."""
    titles = dict.fromkeys(cell[0] for cell in cells if cell)
    return [[title, *(cell[1] if cell and cell[0] == title else "-" for cell in cells)] for title in titles]


def _one_line(text: str) -> str:
    """A model may write anything, a terminal's escape codes too."""
    words = " ".join(text.split())
    return "".join(character if character.isprintable() else "?" for character in words) or "(nothing)"
