"""Tokens as vectors in the residual stream: what each one writes, and the direction that raises its logit."""

from collections.abc import Sequence

from jaxtyping import Float
from torch import Tensor, nn

from manyheads.models.kinds import LANGUAGE_MODELS
from manyheads.models.layers import text_config
from manyheads.models.model import HookedModel
from manyheads.models.weights.norms import stack_of
from manyheads.models.weights.views import is_plain, matrix_of, row_of

Tokens = Sequence[int] | slice


def embedding(hooked: HookedModel, tokens: Tokens) -> Float[Tensor, "tokens d_model"]:
    rows = hooked.model.get_input_embeddings().weight.detach()[tokens].float()
    into_stream, _ = _projections(hooked)
    return rows if into_stream is None else rows @ matrix_of(into_stream).float()


def has_unembedding(hooked: HookedModel) -> bool:
    return (
        hooked.kind in LANGUAGE_MODELS
        and not hooked.untrained
        and is_plain(hooked.model.get_output_embeddings())
    )


def unembedding(hooked: HookedModel, tokens: Tokens) -> Float[Tensor, "tokens d_model"]:
    """Directions that read the stream after its last norm. A masked model's dense layer in between is left out."""
    rows = matrix_of(hooked.model.get_output_embeddings()).T[tokens].float()
    _, out_of_stream = _projections(hooked)
    return (rows if out_of_stream is None else rows @ matrix_of(out_of_stream).to(rows).T).to(hooked.device)


def final_logits(hooked: HookedModel, raw: Tensor) -> Tensor:
    """What the model makes of its unembedding's output."""
    family, config = row_of(hooked.layers[0]), text_config(hooked.model)
    if family.logit_divisor:
        raw = raw / getattr(config, family.logit_divisor)
    cap = getattr(config, family.logit_softcap) if family.logit_softcap else None
    return raw if cap is None else (raw / cap).tanh() * cap


def _projections(hooked: HookedModel) -> list[nn.Module | None]:
    """Into the stream and out of it, where tokens are embedded in fewer dimensions, as in OPT-350M."""
    layer = hooked.layers[0]
    names = row_of(layer).embedding_projections
    return [getattr(stack_of(hooked, layer), name) for name in names] if names else [None, None]
