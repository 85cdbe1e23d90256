"""Tokens as vectors in the residual stream: what each one writes, and the direction that raises its logit."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor

from manyheads.models.kinds import LANGUAGE_MODELS
from manyheads.models.norms import stack_of
from manyheads.models.subject import Subject
from manyheads.models.weights import is_plain, matrix_of

Tokens = Sequence[int] | slice


def embedding(subject: Subject, tokens: Tokens) -> Float[Tensor, "tokens d_model"]:
    rows = subject.model.get_input_embeddings().weight.detach()[tokens].float()
    # OPT-350M embeds in fewer dimensions than its stream has.
    widening = getattr(stack_of(subject, subject.layers[0]), "project_in", None)
    return rows if widening is None else rows @ matrix_of(widening).float()


def has_unembedding(subject: Subject) -> bool:
    return (
        subject.kind in LANGUAGE_MODELS
        and not subject.untrained
        and is_plain(subject.model.get_output_embeddings())
    )


def unembedding(subject: Subject, tokens: Tokens) -> Float[Tensor, "tokens d_model"]:
    """Directions that read the stream after its last norm. A masked model's dense layer in between is left out."""
    rows = matrix_of(subject.model.get_output_embeddings()).T[tokens].float()
    narrowing = getattr(stack_of(subject, subject.layers[-1]), "project_out", None)
    return (rows if narrowing is None else rows @ matrix_of(narrowing).to(rows).T).to(subject.device)
