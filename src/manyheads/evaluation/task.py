"""What is asked of each kind of model, and where its answers are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Int
from torch import Tensor

from manyheads.data.tokenizing import Tokenizing
from manyheads.errors import ManyheadsError
from manyheads.evaluation.distributions import Categorical, FewClasses, Gaussian, Outputs
from manyheads.models.batch import UNSCORED, Batch, Example
from manyheads.models.generation import own_targets
from manyheads.models.kinds import LANGUAGE_MODELS, Kind
from manyheads.models.model import HookedModel

_MASKED_SHARE = 0.15
_NEVER = -1e4  # a logit that softmax turns to 0, yet leaves differences finite


@dataclass(frozen=True)
class Task:
    hooked: HookedModel

    @cached_property
    def distribution(self) -> Categorical | Gaussian:
        if self.hooked.kind in (Kind.REGRESSOR, Kind.RANKER, Kind.EMBEDDING, Kind.FEATURES):
            return Gaussian()
        return Categorical() if self.hooked.kind in LANGUAGE_MODELS else FewClasses()

    @property
    def per_token(self) -> bool:
        """Whether it predicts at many positions, rather than once an example."""
        return self.hooked.kind in (*LANGUAGE_MODELS, Kind.TAGGER, Kind.FEATURES)

    @property
    def unscorable(self) -> str | None:
        """Why this model's outputs cannot say how much a head matters, if they cannot."""
        if self.hooked.kind == Kind.FEATURES:
            return f"{self.hooked.name} has no task head, so there is no prediction for a head to matter to"
        if self.hooked.kind == Kind.MASKED and self.hooked.tokenizer.mask_token_id is None:
            return "the tokenizer has no mask token, which a masked language model needs"
        if any(layer.out_path is None for layer in self.hooked.layers):
            return "no output projection was found after its attention, so its heads cannot be gated"
        return self.hooked.untrained

    def require_scorable(self, job: str) -> None:
        if self.unscorable:
            raise ManyheadsError(f"{job} needs the model's predictions, but {self.unscorable}")

    def with_targets(self, examples: Sequence[Example], seed: int) -> list[Example]:
        """The examples as questions: with next tokens, masks or decoder text, as the model needs."""
        kind = self.hooked.kind
        if kind == Kind.CAUSAL:
            return [replace(example, targets=[*example.ids[1:], UNSCORED]) for example in examples]
        if kind == Kind.MASKED:
            generator = torch.Generator().manual_seed(seed)
            special = Tokenizing(self.hooked).special_ids
            return [self._masked(example, special, generator) for example in examples]
        return own_targets(self.hooked, examples) if kind == Kind.SEQ2SEQ else list(examples)

    def outputs(self, batch: Batch) -> Outputs:
        """One row for each prediction that counts, example after example."""
        kind = self.hooked.kind
        if kind in LANGUAGE_MODELS:
            assert batch.targets is not None, "call with_targets first"
            return self.hooked.outputs(batch, batch.targets != UNSCORED)
        if self.per_token:
            return self.hooked.outputs(batch, batch.mask)
        outputs = self.hooked.outputs(batch)
        if kind == Kind.EMBEDDING:
            # Half the squared distance of two unit vectors is one minus their cosine.
            return torch.nn.functional.normalize(outputs)
        if kind == Kind.SPANS:
            return outputs.masked_fill(~batch.mask[:, None], _NEVER).flatten(0, 1)
        if kind == Kind.MULTI_LABEL:
            return torch.stack([torch.zeros_like(outputs), outputs], -1).flatten(0, 1)
        return outputs

    def labels(self, batch: Batch) -> Int[Tensor, " predictions"] | None:
        """The right answer for each row of `outputs`, UNSCORED where it is unknown; None if none is known."""
        if batch.targets is not None:
            return batch.targets[batch.targets != UNSCORED]
        labels = [UNSCORED if example.label is None else example.label for example in batch.examples]
        return None if set(labels) == {UNSCORED} else torch.tensor(labels, device=batch.ids.device)

    def _masked(self, example: Example, special: set[int], generator: torch.Generator) -> Example:
        maskable = [index for index, token in enumerate(example.ids) if token not in special] or [0]
        count = max(1, round(_MASKED_SHARE * len(maskable)))
        ids = list(example.ids)
        targets = [UNSCORED] * len(ids)
        for chosen in torch.randperm(len(maskable), generator=generator)[:count].tolist():
            position = maskable[chosen]
            targets[position] = ids[position]
            ids[position] = self.hooked.tokenizer.mask_token_id
        return replace(example, ids=ids, targets=targets)
