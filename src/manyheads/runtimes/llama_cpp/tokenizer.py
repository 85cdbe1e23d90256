"""A tokenizer in llama.cpp's terms, found from the tokenizer's own definition."""

import json
import re
from collections.abc import Mapping
from typing import Any

import gguf
from gguf import TokenType

from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.models.generation import stop_ids
from manyheads.models.model import HookedModel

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


def add_tokenizer(writer: gguf.GGUFWriter, hooked: HookedModel) -> None:
    backend = getattr(hooked.tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise _refusal("has no tokenizer.json form")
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
        return list(
            dict.fromkeys(token for token in ids if token is not None and token < hooked.vocabulary_size)
        )

    opening = Tokenizing(hooked).default_specials[0]
    if len(opening) > 1:
        raise _refusal("starts a text with more than one special token")
    ends = present(tokenizer.eos_token_id, *stop_ids(hooked))
    writer.add_add_bos_token(bool(opening))
    # An end token after a prompt would end the text before it began.
    writer.add_add_eos_token(False)
    # Without an id for the start, llama.cpp would take an ordinary token for it.
    for token in present(*opening, tokenizer.bos_token_id, *ends)[:1]:
        writer.add_bos_token_id(token)
    for token in present(tokenizer.unk_token_id):
        writer.add_unk_token_id(token)
    for token in present(tokenizer.pad_token_id):
        writer.add_pad_token_id(token)
    # A chat model may stop at several tokens, and the format has three keys that stop generation.
    for add, token in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends, strict=False
    ):
        add(token)


def _add_chat_template(writer: gguf.GGUFWriter, template: str | Mapping[str, str] | None) -> None:
    if isinstance(template, Mapping):
        writer.add_chat_template([{"name": name, "template": text} for name, text in template.items()])
    elif template:
        writer.add_chat_template(template)
