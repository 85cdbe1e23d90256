"""A Modelfile for Ollama, which does not run a GGUF file's own chat template.

Without one, Ollama takes the most similar of its own templates, and so loses a default system message.
"""

import json
import re
import shlex
from pathlib import Path

from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.writing.atomic import write_file
from manyheads.files.writing.outputs import check_outputs
from manyheads.models.model import HookedModel
from manyheads.runtimes.llama_cpp.chat import ChatFormat, chat_format
from manyheads.runtimes.llama_cpp.generation import sampling_settings, stop_tokens

_HEADER = "# Written by manyheads, for Ollama."
_QUOTES = '"""'
# In Go's template language. The words in capitals stand for the texts of a `ChatFormat`.
_TEMPLATE = """{{- if .System }}BEFORE_SYSTEM{{ .System }}AFTER_SYSTEM
{{- else }}OPENING
{{- end }}
{{- range $index, $message := .Messages }}
{{- $last := eq (len (slice $.Messages $index)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}AFTER_LAST_USER{{ else }}AFTER_USER{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}AFTER_ASSISTANT{{ end }}
{{- end }}
{{- end }}"""


def write_modelfile(hooked: HookedModel, gguf_path: Path) -> tuple[list[str], list[str]]:
    """Write it beside the GGUF file. Returns notes and warnings."""
    path = gguf_path.with_suffix(".Modelfile")
    chat = chat_format(hooked.tokenizer)
    lines = [
        _HEADER,
        *_command("FROM", f"./{gguf_path.name}"),
        *_chat_lines(hooked, chat),
        *_parameters(hooked),
    ]
    try:
        check_outputs([path], [])
        write_file(path, "\n".join(lines) + "\n")
    except ManyheadsError as error:  # The export itself is done.
        return [], [f"No Modelfile for Ollama was written: {error}."]
    note = f"For Ollama, run: {shlex.join(['ollama', 'create', 'NAME', '-f', str(path)])}"
    if chat is None:
        return [note], [f"The chat template has no form in Ollama's terms, so {path} lacks a TEMPLATE."]
    return [note], []


def _chat_lines(hooked: HookedModel, chat: ChatFormat | None) -> list[str]:
    if chat is None:
        return []
    # Ollama adds the start token itself, where the file asks for one.
    start = hooked.tokenizer.decode(Tokenizing(hooked).default_specials[0])
    # Where the template has no place for a system message, it goes before the user's first one.
    before, after = chat.around_system or (chat.opening, "\n\n")
    texts = {
        "BEFORE_SYSTEM": before.removeprefix(start),
        "AFTER_SYSTEM": after,
        "OPENING": chat.opening.removeprefix(start),
        "AFTER_USER": chat.after_user,
        "AFTER_LAST_USER": chat.after_last_user,
        "AFTER_ASSISTANT": chat.after_assistant,
    }
    template = re.sub("|".join(texts), lambda word: _literal(texts[word[0]]), _TEMPLATE)
    return [*_command("TEMPLATE", template), *_command("SYSTEM", chat.default_system)]


def _parameters(hooked: HookedModel) -> list[str]:
    generation = hooked.model.generation_config
    settings = sampling_settings(generation)
    # Ollama penalises repeats by default, which transformers does not.
    settings["repeat_penalty"] = settings.pop("repetition_penalty", 1.0)
    if settings["repeat_penalty"] != 1:
        settings["repeat_last_n"] = -1  # the whole context
    strings = generation.stop_strings or []
    stops = [hooked.tokenizer.decode([token]) for token in stop_tokens(hooked)]
    stops += [strings] if isinstance(strings, str) else strings
    lines = [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return lines + [line for stop in stops for line in _command("PARAMETER stop", stop)]


def _literal(text: str) -> str:
    """Any text as a string of Go's templates, whose escapes are those of JSON."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"


def _command(name: str, value: str) -> list[str]:
    """A Modelfile cannot escape its own quotes, so a value that has them is left out."""
    return [f"{name} {_QUOTES}{value}{_QUOTES}"] if value and _QUOTES not in value else []
