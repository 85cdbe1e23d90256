"""What dropping or rounding one KV head's far past would change, as `gradient · (z under it - z)` at each query.

`z` is worked out exactly for every way, so only the rest of the model is taken as linear. Each way needs just two
sums over the far past, and one pass over the keys gives them for every length of window.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from manyheads.modeling.packing import packing
from manyheads.modeling.rounding import Places, Rounding, noise_gain
from manyheads.models.hooks.attention import AttentionInputs
from manyheads.plan import FIRST_TOKENS

# The ways to keep the far past, in order: not at all, with keys of these widths, and with values of those. With more
# bits the changes are small and linear, so their cost follows from the error of the rounding.
KEY_WIDTHS = (1, 2, 3)
VALUE_WIDTHS = (1, 2)

_BLOCK_SCORES = {"cpu": 2**19}  # which stay in the processor's cache
_BLOCK_SCORES_ELSEWHERE = 2**27
_FEWEST_QUERIES = 16
_LEAST_MASS = 1e-6  # float32 cannot tell less attention from none


def far_changes(
    inputs: AttentionInputs,
    heads: Sequence[int],
    gradient: Float[Tensor, "1 all_heads query d_head"],
    tokens_read: int,
    windows: Sequence[int],
    rounding: Rounding | None,
) -> Float[Tensor, "query heads windows ways"]:
    """For `heads`, which share one KV head. `tokens_read` counts the queries and all tokens before them.

    Without `rounding`, the only way is to drop.
    """
    heads = list(heads)
    scoring = inputs.scoring.of_heads(heads)
    visible = scoring.visible(inputs.query, inputs.key)[0]
    query = inputs.query[0, heads].float() * scoring.scaling
    key, value = inputs.key[0, heads[0]].float(), inputs.value[0, heads[0]].float()
    # A layer with a sliding window of its own has dropped its first keys already.
    places = Places(tokens_read - len(key), tokens_read)
    head = _Head(key, value, scoring.softcap, scoring.sinks)
    if rounding is not None:
        head.round(rounding, places)

    most = _BLOCK_SCORES.get(key.device.type, _BLOCK_SCORES_ELSEWHERE)
    size = max(_FEWEST_QUERIES, most // (len(heads) * len(key)))
    count = query.shape[1]
    blocks = []
    for start in range(0, count, size):
        own = slice(start, start + size)
        end = tokens_read - count + min(start + size, count)
        far = _FarSums.of(places.start, tokens_read - count + start, end, windows, key.device)
        blocks.append(head.changes(query[:, own], gradient[0, heads, own].float(), visible[:, own], far))
    return torch.cat(blocks, 1).transpose(0, 1)


@dataclass(frozen=True)
class _FarSums:
    """Sums over each query's far past, for each window. Most keys lie beyond all windows, and need no mask."""

    always: slice
    band: slice
    in_band: Float[Tensor, "query band windows"]

    @classmethod
    def of(
        cls, first_key: int, start: int, end: int, windows: Sequence[int], device: torch.device
    ) -> "_FarSums":
        first = max(first_key, FIRST_TOKENS)
        band_start = max(first, start - max(windows) + 1)
        band_end = max(band_start, end - min(windows))
        distance = torch.arange(start, end, device=device)[:, None] - torch.arange(
            band_start, band_end, device=device
        )
        in_band = distance[..., None] >= torch.tensor(windows, device=device)
        always = slice(first - first_key, band_start - first_key)
        return cls(always, slice(band_start - first_key, band_end - first_key), in_band.float())

    def __call__(self, by_key: Float[Tensor, "heads query key"]) -> Float[Tensor, "heads query windows"]:
        banded = by_key[..., self.band].transpose(0, 1) @ self.in_band
        return by_key[..., self.always].sum(-1, keepdim=True) + banded.transpose(0, 1)


class _Head:
    def __init__(self, key: Tensor, value: Tensor, softcap: float | None, sinks: Tensor | None) -> None:
        self.key, self.value, self.softcap, self.sinks = key, value, softcap, sinks
        self.key_inverse: Tensor | None = None
        self.rounded_keys: list[Tensor] = []  # each with its variance as one more number
        self.value_errors: list[Tensor] = []

    def round(self, rounding: Rounding, places: Places) -> None:
        self.key_inverse = rounding.key_inverse[0]
        key_forms = rounding.key_forms(self.key[None, None], places)
        for width in KEY_WIDTHS:
            forms, variance = _rounded(key_forms, width)
            self.rounded_keys.append(torch.cat([rounding.keys(forms, places), variance.mT], -1)[0, 0])
        value_forms = rounding.value_forms(self.value[None, None])
        for width in VALUE_WIDTHS:
            forms, _ = _rounded(value_forms, width)
            self.value_errors.append(rounding.values(forms.mT)[0, 0] - self.value)

    def changes(self, query: Tensor, gradient: Tensor, visible: Tensor, far: _FarSums) -> Tensor:
        hidden = torch.zeros_like(visible, dtype=query.dtype).masked_fill_(~visible, -torch.inf)
        scores = self._capped(query @ self.key.T).add_(hidden)
        log_total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            log_total = torch.logaddexp(log_total, self.sinks.to(log_total)[:, None, None])
        pattern = _exp_(scores.sub_(log_total))

        # What moving attention to each key is worth, against where it lies now.
        worth = gradient @ self.value.T
        worth -= (pattern * worth).sum(-1, keepdim=True)
        far_worth = far(pattern * worth)
        near_mass = (1 - far(pattern)).clamp(min=_LEAST_MASS)
        ways = [-far_worth / near_mass]
        if self.key_inverse is not None:
            with_gain = torch.cat([query, -noise_gain(query @ self.key_inverse.T)], -1)
            for key in self.rounded_keys:
                weights = _exp_(self._capped(with_gain @ key.T).sub_(log_total).add_(hidden))
                mass = near_mass + far(weights)
                ways.append((far(weights.mul_(worth)) - far_worth) / mass)
            ways += [far((gradient @ error.T).mul_(pattern)) for error in self.value_errors]
        return torch.stack(ways, -1)

    def _capped(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else scores.div_(self.softcap).tanh_().mul_(self.softcap)


def _rounded(forms: Tensor, width: int) -> tuple[Tensor, Tensor]:
    bits = packing((width,), forms.shape[-2], forms.device)
    return bits.restore(*bits.round(forms))


def _exp_(logarithms: Tensor) -> Tensor:
    # The lower bound keeps denormal numbers out, on which a processor is many times slower.
    return logarithms.clamp_(-50, 50).exp_()
