"""`manyheads.explain`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields as dataclass_fields
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from manyheads.analysis.explaining.explained import Explained, explain_text, require_predictions
from manyheads.analysis.explaining.parts import Part
from manyheads.analysis.explaining.predictions import Prediction
from manyheads.analysis.explaining.roles import measure_roles
from manyheads.analysis.explaining.scores import Score
from manyheads.analysis.explaining.text import prepare_text
from manyheads.analysis.precision import fast_products
from manyheads.api.inspect import Census
from manyheads.api.result import Result, paths_among
from manyheads.compute.onednn import fast_float32
from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.files.text.one_chat import read_one_chat
from manyheads.files.text.records import Record
from manyheads.files.writing.atomic import write_file
from manyheads.files.writing.outputs import check_outputs
from manyheads.heads import parse_head
from manyheads.loading.checkpoint import LoadOptions
from manyheads.loading.opening import ModelSource, open_model
from manyheads.models.kinds import Kind
from manyheads.models.model import HookedModel
from manyheads.models.weights.views import require_weights
from manyheads.report.explain_page.render import explain_page
from manyheads.report.summaries.blocks import summary_html
from manyheads.report.summaries.explain import explanation_summary

_OF_A_PREDICTION = (*(field.name for field in dataclass_fields(Prediction)), "parts", "by_node", "by_source")
_OF_A_SCORE = tuple(field.name for field in dataclass_fields(Score))


class Explanation(Result):
    """Why a model predicted a token, or why a head looked where it did.

    It has the members of the first prediction in `answer`, such as `token`, `logit` and `parts`. If a head was named,
    it has those of that head's score in their place: `query`, `key`, `score`, `query_parts` and `key_parts`.
    It keeps the model and its one pass, from which `why` and `save` split further scores.
    """

    def __init__(
        self,
        explained: Explained,
        focus: Score | None,
        notes: list[str],
        load_options: LoadOptions,
        bos: bool,
        inputs: Sequence[object],
    ) -> None:
        self.model = explained.hooked.name
        self.tokens = explained.tokens
        self.decoder_tokens = explained.decoder_tokens
        self.answer = explained.predictions
        self.focus = focus
        self.notes = notes
        self._explained = explained
        self._load_options = replace(load_options, revision=None)
        self._bos = bos
        self._input_paths = paths_among(inputs)

    def __getattr__(self, name: str) -> Any:
        if name not in (*_OF_A_PREDICTION, *_OF_A_SCORE):
            raise AttributeError(f"an explanation has no {name!r}")
        if (name in _OF_A_SCORE) != (self.focus is not None):
            asked = "without head=" if self.focus else "with head=, or call why(head)"
            raise AttributeError(f"this explanation has no {name!r}; call explain {asked}")
        return getattr(self.focus or self.answer[0], name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(_OF_A_SCORE if self.focus else _OF_A_PREDICTION)]

    def __repr__(self) -> str:
        subject = self.focus.head if self.focus else repr("".join(each.token for each in self.answer))
        return f"<Explanation of {subject} in {self.model}>"

    def why(self, head: str, query: int | None = None, key: int | None = None) -> Score:
        """Why this head looked from `query` to `key` in the same text. The model does not run again."""
        with self._reopened():
            return self._explained.score(self._explained.look(head, query, key))

    @cached_property
    def roles(self) -> dict[str, list[str]]:
        """Each head's roles, as `inspect` finds them on probes. They are measured when first asked for."""
        with self._reopened() as hooked, fast_products(hooked, self._load_options.dtype):
            return measure_roles(Tokenizing(hooked, self._bos))

    def save(self, path: str | PathLike[str], *, roles: Census | bool = True) -> None:
        """Write the page: one HTML file that works offline.

        Measuring the heads' roles takes most of the time. `roles` may be what `inspect` gave, or False for none.
        """
        check_outputs([Path(path)], self._input_paths)
        if isinstance(roles, Census):
            found = {head.id: list(head.roles) for head in roles.heads}
            if found.keys() != self._explained.scores.heads.keys():
                raise ManyheadsError(f"these roles are of another model's heads; inspect {self.model}")
        else:
            found = self.roles if roles else {}
        with self._reopened():
            write_file(Path(path), explain_page(self._explained, self.focus, found))

    @contextmanager
    def _reopened(self) -> Iterator[HookedModel]:
        hooked = self._explained.hooked
        with open_model(hooked.model, hooked.tokenizer, self._load_options), fast_float32(hooked.model):
            yield hooked

    def _repr_html_(self) -> str:
        return summary_html(explanation_summary(self))

    def _rows(self) -> list[dict[str, Any]]:
        if self.focus:
            focus = self.focus
            sides = (
                ("query", focus.query_parts, focus.query_contrast),
                ("key", focus.key_parts, focus.key_contrast),
            )
            rows = []
            for side, parts, contrast in sides:
                against = {part.node: part.effect for part in contrast or ()}
                rows += [
                    {"side": side, "node": node, "effect": effect, "contrast": against.get(node)}
                    for node, _, effect in parts
                ]
            return rows
        return [
            {
                "position": each.position,
                "token": each.token,
                **part._asdict(),
                "source_token": self.source_token(part),
            }
            for each in self.answer
            for part in each.parts
        ]

    def source_token(self, part: Part) -> str | None:
        """The token that a head read. In an encoder-decoder, the `dec.` heads read the decoder's tokens."""
        tokens = self.decoder_tokens if self.decoder_tokens and part.node.startswith("dec.") else self.tokens
        return None if part.source is None else tokens[part.source]

    def _fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "model": self.model,
            "tokens": self.tokens,
            "decoder_tokens": self.decoder_tokens,
        }
        if self.focus:
            fields |= _plain(self.focus, _OF_A_SCORE)
        else:
            names = "token", "token_id", "position", "logit", "probability", "parts"
            answer = [_plain(prediction, names) for prediction in self.answer]
            fields |= answer[0] | {"answer": answer if len(answer) > 1 else None}
        return fields | {"notes": self.notes}


def _plain(subject: Prediction | Score, names: Sequence[str]) -> dict[str, Any]:
    values = {name: getattr(subject, name) for name in names}
    lists = {name: parts for name, parts in values.items() if isinstance(parts, list)}
    return values | {name: [part._asdict() for part in parts] for name, parts in lists.items()}


def explain(
    model: ModelSource,
    text: str | None = None,
    *,
    messages: str | PathLike[str] | Sequence[Mapping[str, Any]] | None = None,
    tokenizer: Any = None,
    token: str | None = None,
    generate: int | None = None,
    head: str | None = None,
    query: int | None = None,
    key: int | None = None,
    bos: bool = True,
    encoding: str | None = None,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> Explanation:
    """Split a prediction among the MLPs and the heads, and each head's part among the tokens that it read.

    The prediction follows `text`, or the chat in `messages`. It is of `token`, or of the likeliest one, or of each
    of the `generate` tokens that the model writes. With `head`, one of that head's scores is split instead, among
    all that wrote its `query` and all that wrote its `key`. These are positions, counted in tokens from 0.
    """
    _check_request(text, messages, token, generate, head, query, key)
    notes: list[str] = []
    prompt = Record(text) if text is not None else read_one_chat(messages, encoding, notes)
    load_options = LoadOptions(device, dtype, trust_remote_code, revision, read_only=True)
    with open_model(model, tokenizer, load_options) as hooked:
        tokenizing = Tokenizing(hooked, bos)
        require_weights(hooked, "explain")
        if head is None or token is not None or generate:
            require_predictions(hooked)
        if generate and not (hooked.kind == Kind.SEQ2SEQ or (hooked.kind == Kind.CAUSAL and hooked.causal)):
            raise ManyheadsError(
                f"{hooked.name} is a {hooked.kind} that writes no text; leave out --generate"
            )
        prepared = prepare_text(tokenizing, prompt, token, generate)
        explained = explain_text(tokenizing, prepared, predictions=head is None)
        focus = None if head is None else explained.score(explained.look(head, query, key))
    return Explanation(explained, focus, notes + explained.notes, load_options, bos, [model, messages])


def _check_request(
    text: object,
    messages: object,
    token: object,
    generate: object,
    head: str | None,
    query: object,
    key: object,
) -> None:
    """What can be refused before the model is loaded."""
    if (text is None) == (messages is None):
        raise ManyheadsError("give either a text with --text, or a chat with --messages")
    for flag, value in (("--text", text), ("--token", token)):
        if value is not None and not (isinstance(value, str) and value):
            raise ManyheadsError(f"{flag} is one text that is not empty, not {value!r}")
        if isinstance(value, str) and any("\ud800" <= character <= "\udfff" for character in value):
            raise ManyheadsError(f"{flag} holds bytes that are not valid text; give it in UTF-8")
    if generate is not None and (
        isinstance(generate, bool) or not isinstance(generate, Integral) or generate < 1
    ):
        raise ManyheadsError(f"--generate is a number of tokens, 1 or more, not {generate!r}")
    if generate and token is not None:
        raise ManyheadsError(
            "--token names the answer, and --generate lets the model write it; leave one out"
        )
    if head is not None:
        parse_head(head)
    elif query is not None or key is not None:
        raise ManyheadsError(
            "--query and --key say where a head looks from and to; name the head with --head"
        )
