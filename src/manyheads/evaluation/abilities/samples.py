"""Greedy text after a few fixed prompts, for a person to read. The prompts are model-written."""

from jinja2 import TemplateError

from manyheads.data.tokenizing import Tokenizing
from manyheads.models.generation import greedy_continuations
from manyheads.models.model import HookedModel

_OPENINGS = ["The sky is blue because", "To make a cup of tea, first", "def is_even(number):"]
_QUESTIONS = [
    "Why is the sky blue?",
    "Name three rivers in Europe.",
    "Write a Python function that tells whether a number is even.",
]


def greedy_samples(hooked: HookedModel, tokens: int) -> list[dict[str, str]]:
    """A chat model is asked questions through its template. Any other goes on from the start of a text."""
    tokenizing = Tokenizing(hooked)
    if hooked.tokenizer.chat_template:
        prompts = {question: _chat_ids(tokenizing, question) for question in _QUESTIONS}
    else:
        start = tokenizing.default_specials[0]
        prompts = {opening: [*start, *tokenizing.token_ids(opening)] for opening in _OPENINGS}
    prompts = {prompt: ids for prompt, ids in prompts.items() if 0 < len(ids) < hooked.context}
    if not prompts:
        return []
    room = hooked.context - max(map(len, prompts.values()))
    written = greedy_continuations(hooked, list(prompts.values()), min(tokens, room))
    return [
        {"prompt": prompt, "text": hooked.tokenizer.decode(ids)}
        for prompt, ids in zip(prompts, written, strict=True)
    ]


def _chat_ids(tokenizing: Tokenizing, question: str) -> list[int]:
    chat = [{"role": "user", "content": question}]
    try:
        text = tokenizing.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    except TemplateError:  # It wants another kind of chat, which is no reason to give up an edit.
        return []
    return tokenizing.token_ids(text)
