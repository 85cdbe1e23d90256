"""A tokenizer in llama.cpp's terms, found from its published tokenizer.json."""

import json
import re
from collections.abc import Mapping
from typing import Any

import gguf
from gguf import TokenType
from tokenizers import Tokenizer

from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.models.model import HookedModel
from manyheads.runtimes.llama_cpp.generation import stop_tokens
from manyheads.runtimes.transformers.tokenizer_files import DEFINITION, Files, tokenizer_files

_MOST_NAMED = 12
_SPACE_MARK = "▁"
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ONE_DIGIT = r"\p{N}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3_WORDS = "|".join(
    [_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES]
)
_QWEN2_WORDS = _LLAMA3_WORDS.replace("{1,3}", "")
_TEKKEN_WORDS = "|".join(
    [
        f"{_LEAD}{_UPPER}*{_LOWER}+",
        f"{_LEAD}{_UPPER}+{_LOWER}*",
        _ONE_DIGIT,
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _SPACES,
    ]
)
# llama.cpp knows a pre-tokenizer only by name. Each name stands for the patterns that split the text, in order,
# and for whether a word that is in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    ((_GPT2_WORDS,), False): "gpt-2",
    ((_ONE_DIGIT, _GPT2_WORDS), False): "smollm",
    ((_LLAMA3_WORDS,), True): "llama-bpe",
    ((_LLAMA3_WORDS,), False): "smaug-bpe",
    ((_QWEN2_WORDS,), False): "qwen2",
    ((_TEKKEN_WORDS,), True): "tekken",
}

Definition = Mapping[str, Any]  # a tokenizer.json, or a part of one


def published_backend(hooked: HookedModel, files: Files) -> Tokenizer:
    """The model's tokenizer, with the steps of its tokenizer.json where transformers has put in others."""
    backend = getattr(hooked.tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise _refusal("has no tokenizer.json form")
    # The settings of transformers may add tokens, so those are taken as it has loaded them.
    definition = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    if file := tokenizer_files(hooked.tokenizer, files).get(DEFINITION):
        published = json.loads(file)
        definition |= {part: published.get(part) for part in ("normalizer", "pre_tokenizer", "model")}
    return Tokenizer.from_str(json.dumps(definition))


def add_tokenizer(writer: gguf.GGUFWriter, hooked: HookedModel, backend: Tokenizer) -> list[str]:
    """Returns warnings that name what the format cannot hold."""
    definition = json.loads(backend.to_str())
    if definition["model"]["type"] != "BPE":
        raise _refusal(f"is a {definition['model']['type']} model, not byte-level or SentencePiece-style BPE")
    steps = [*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"])]
    tokens, types = _vocabulary(definition, hooked.vocabulary_size)
    if any(step["type"] == "ByteLevel" for step in steps):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(steps, definition["model"]))
        writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(_starts_with_space(steps))
        writer.add_token_scores(_scores(tokens, definition["model"]))
        _mark_bytes(tokens, types, definition["model"])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_ids(writer, hooked)
    _add_chat_template(writer, hooked.tokenizer.chat_template)
    return _warnings(definition, steps, chats=bool(hooked.tokenizer.chat_template))


def tokenizer_notes(backend: Tokenizer) -> list[str]:
    if backend.normalizer is None or backend.normalizer.normalize_str("e\u0301") != "é":
        return []
    return [
        "llama.cpp leaves out this tokenizer's NFC step, so a letter typed with a separate accent differs."
    ]


def _warnings(definition: Definition, steps: list[Definition], *, chats: bool) -> list[str]:
    warnings = []
    for flag in ("lstrip", "rstrip", "single_word"):
        if flagged := [repr(token["content"]) for token in definition["added_tokens"] if token[flag]]:
            more = f" and {len(flagged) - _MOST_NAMED} more" if len(flagged) > _MOST_NAMED else ""
            warnings.append(
                f"GGUF cannot hold the {flag} of the added tokens {', '.join(flagged[:_MOST_NAMED])}{more}, so "
                "llama.cpp can give other tokens next to them."
            )
    if chats and any(step.get("prepend_scheme") == "first" for step in steps):
        warnings.append(
            "GGUF cannot hold this tokenizer's prepend_scheme, so in a chat llama.cpp puts a space after each special "
            "token, where the tokenizer puts one only before the whole text."
        )
    return warnings


def _refusal(reason: str) -> ManyheadsError:
    return ManyheadsError(
        f"llama.cpp would give other tokens than this tokenizer, which {reason}; use --to onnx"
    )


def _steps(stage: Definition | None) -> list[Definition]:
    """A normalizer's or pre-tokenizer's steps as a flat list."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    parts = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for part in parts for step in _steps(part)]


def _vocabulary(definition: Definition, size: int) -> tuple[list[str], list[TokenType]]:
    """One token for each row of the embedding, which often has more rows than the tokenizer has tokens."""
    known = {index: (text, TokenType.NORMAL) for text, index in definition["model"]["vocab"].items()}
    for added in definition["added_tokens"]:
        known[added["id"]] = (
            added["content"],
            TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
        )
    entries = [known.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in entries], [kind for _, kind in entries]


def _pre_tokenizer_name(steps: list[Definition], model: Definition) -> str:
    patterns = []
    for step in steps:
        match step:
            case {"type": "NFC"}:  # llama.cpp leaves this out, and nearly all text is in that form already.
                pass
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2_WORDS] if step["use_regex"] else []
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_ONE_DIGIT)
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
                patterns.append(pattern)
            case _:
                raise _refusal(f"has the step {json.dumps(step)}")
    name = _PRE_TOKENIZERS.get((tuple(patterns), model["ignore_merges"]))
    if name is None:
        raise _refusal(f"splits text unlike each of the pre-tokenizers {', '.join(_PRE_TOKENIZERS.values())}")
    return name


def _starts_with_space(steps: list[Definition]) -> bool:
    """Whether a SentencePiece-style tokenizer puts a space before the text."""
    prepends = False
    marks_spaces = False
    for step in steps:
        if step["type"] == "Metaspace" and step["replacement"] == _SPACE_MARK:
            marks_spaces = True
            prepends = prepends or step["prepend_scheme"] != "never"
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}:
            marks_spaces = True
        elif step == {"type": "Prepend", "prepend": _SPACE_MARK}:
            prepends = True
        else:
            raise _refusal(f"has the step {json.dumps(step)}")
    if not marks_spaces:
        raise _refusal("is neither byte-level nor SentencePiece-style")
    return prepends


def _scores(tokens: list[str], model: Definition) -> list[float]:
    """llama.cpp joins first the pair whose result scores highest, so a token scores minus its first merge's rank."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(model["merges"]):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(token, len(model["merges"]))) for token in tokens]


def _mark_bytes(tokens: list[str], types: list[TokenType], model: Definition) -> None:
    byte_ids = [index for index, token in enumerate(tokens) if _BYTE_TOKEN.fullmatch(token)]
    if not model["byte_fallback"] or len(byte_ids) < 256:
        raise _refusal("has no byte tokens to spell an unknown character with")
    for index in byte_ids:
        types[index] = TokenType.BYTE


def _add_special_ids(writer: gguf.GGUFWriter, hooked: HookedModel) -> None:
    tokenizer = hooked.tokenizer

    def present(*ids: int | None) -> list[int]:
        return [token for token in ids if token is not None and token < hooked.vocabulary_size]

    opening = Tokenizing(hooked).default_specials[0]
    if len(opening) > 1:
        raise _refusal("starts a text with more than one special token")
    writer.add_add_bos_token(bool(opening))
    # An end token after a prompt would end the text before it began.
    writer.add_add_eos_token(False)
    # Without an id for the start, llama.cpp would take an ordinary token for it.
    for token in present(*opening, tokenizer.bos_token_id, *stop_tokens(hooked))[:1]:
        writer.add_bos_token_id(token)
    for token in present(tokenizer.unk_token_id):
        writer.add_unk_token_id(token)
    for token in present(tokenizer.pad_token_id):
        writer.add_pad_token_id(token)


def _add_chat_template(writer: gguf.GGUFWriter, template: str | Mapping[str, str] | None) -> None:
    if isinstance(template, Mapping):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)
