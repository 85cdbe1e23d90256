"""The tokens to explain: a text or a chat, and the answer that follows it."""

from dataclasses import dataclass, field

import torch

from manyheads.data.answers import continued
from manyheads.data.chats import chat_text
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Record
from manyheads.models.batch import Example
from manyheads.models.generation import Reading, read
from manyheads.models.kinds import Kind


@dataclass(frozen=True)
class Text:
    example: Example  # all that the model reads: the prompt, and the answer but for its last token
    positions: list[int]  # of the predictions; in an encoder-decoder, among the decoder's tokens
    answer: list[int] | None  # the token to explain at each, or None for the likeliest
    notes: list[str] = field(default_factory=list)


def prepare_text(tokenizing: Tokenizing, prompt: Record, token: str | None, generate: int | None) -> Text:
    hooked = tokenizing.hooked
    notes: list[str] = []
    text = prompt.text
    if prompt.messages:
        if tokenizing.tokenizer.chat_template is None:
            raise ManyheadsError(
                f"{hooked.name} has no chat template; write the chat out, and give it with --text"
            )
        text = chat_text(tokenizing.tokenizer, prompt, notes, to_continue=True)
        if not tokenizing.bos:
            notes.append("--no-bos changes nothing in a chat, whose template writes its own special tokens.")
    else:
        notes += tokenizing.notes()

    ids, answer = tokenizing.token_ids(text), None
    if token is not None:
        ids, answer = _with_token(tokenizing, text, token, notes)
    elif hooked.kind == Kind.CAUSAL and text.endswith(" "):
        notes.append("The text ends in a space, which most tokenizers join to the next word. Try it without.")
    if not prompt.messages:
        ids = tokenizing.with_probe_specials(ids)
    begun = [hooked.decoder_start_id, *tokenizing.probe_specials[0]] if hooked.has_decoder else None
    # The answer's last token is predicted, and never read.
    added = max(generate or len(answer or ()), 1) - 1
    length = max(len(ids), len(begun or ids) + added)
    if not ids or length > hooked.context:
        raise ManyheadsError(
            f"the text{' with its answer' if added else ''} has {length:,} tokens, and {hooked.name} takes 1 to "
            f"{hooked.context:,}; change its length"
        )
    if generate:
        answer = _greedy(tokenizing, ids, begun, generate) or None
    if hooked.kind not in (Kind.CAUSAL, Kind.SEQ2SEQ):
        mask = tokenizing.tokenizer.mask_token_id
        masks = [position for position, each in enumerate(ids) if each == mask]
        return Text(Example(ids, tokenizing.segments(ids), begun), masks, answer, notes)
    before = begun or ids
    written = [*before, *(answer or [])[:-1]]
    example = Example(ids, decoder_ids=written) if begun else Example(written)
    return Text(example, list(range(len(before) - 1, len(written))), answer, notes)


def _with_token(
    tokenizing: Tokenizing, text: str, word: str, notes: list[str]
) -> tuple[list[int], list[int]]:
    """The text's tokens and the word's, as the model would have met them together."""
    tokenizer, kind = tokenizing.tokenizer, tokenizing.hooked.kind
    if kind == Kind.CAUSAL:
        joined = continued(tokenizing, text, [word], may_shorten=text.endswith(" "))
        ids, answer = joined.context, list(joined.endings[0])
    else:
        ids, answer = tokenizing.token_ids(text), tokenizing.token_ids(word)
    if not answer or (tokenizer.unk_token_id in answer and tokenizer.unk_token not in word):
        raise ManyheadsError(f"the tokenizer has no token for {word!r}; change --token")
    before = text.partition(tokenizer.mask_token)[0] if kind == Kind.MASKED and tokenizer.mask_token else text
    follows_word = (
        before.endswith(" ") if kind == Kind.MASKED else kind == Kind.CAUSAL and not before[-1:].isspace()
    )
    if (
        follows_word
        and word[0].isalpha()
        and word[0] < "\u0e00"
        and tokenizing.token_ids(f" {word}") != answer
    ):
        notes.append(
            f"{word!r} has no space before it, so it is explained as a word's ending. Did you mean {' ' + word!r}?"
        )
    return ids, answer


def _greedy(tokenizing: Tokenizing, ids: list[int], begun: list[int] | None, tokens: int) -> list[int]:
    hooked = tokenizing.hooked
    prompt = torch.tensor([ids], device=hooked.device)
    if begun is None:
        return read(hooked, prompt).greedy(tokens)[0]
    reading = Reading(
        hooked, {"encoder_outputs": hooked.model.get_encoder()(input_ids=prompt)}, torch.empty(0)
    )
    reading.feed(torch.tensor([begun]))
    return reading.greedy(tokens)[0]
