"""Role scores in the logs of transformers' `Trainer`."""

import warnings
from typing import Any, Self

from transformers import TrainerCallback

from manyheads.errors import ManyheadsError
from manyheads.training.watching import RoleWatcher, best_scores


class RoleCallback(TrainerCallback):
    """Adds the best `previous_token`, `duplicate_token` and `induction` score to what the trainer logs.

    They are the scores of `manyheads.inspect`, on the same probes. `history` keeps them for every head, from
    before the first step on.

    Args:
        tokenizer: By default the trainer's `processing_class`, or that of the model's checkpoint.
        every: The fewest steps between two measurements. By default there is one whenever the trainer logs.
        seed: Chooses the probes.
    """

    def __init__(self, *, tokenizer: Any = None, every: int = 1, seed: int = 0) -> None:
        if not isinstance(every, int) or every < 1:
            raise ManyheadsError(f"every is a number of steps, 1 or more, not {every!r}")
        self.history: list[dict[str, Any]] = []
        self._tokenizer = tokenizer
        self._every = every
        self._seed = seed
        self._watcher: RoleWatcher | None = None

    def attach(self, trainer: Any) -> Self:
        """Join `trainer` ahead of its reporters, so that TensorBoard, W&B and the like get the scores too."""
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = [self, *(callback for callback in callbacks if callback is not self)]
        return self

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: Any, processing_class: Any = None, **_: Any
    ) -> None:
        # A processor holds its tokenizer.
        from_trainer = getattr(processing_class, "tokenizer", processing_class)
        tokenizer = from_trainer if self._tokenizer is None else self._tokenizer
        self._watcher = RoleWatcher(model, tokenizer, self._seed)
        self.history = [row for row in self.history if row["step"] < state.global_step]
        self._measure(self._watcher, state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, float], **_: Any) -> None:
        if self._watcher is None or state.global_step < self.history[-1]["step"] + self._every:
            return
        try:
            best = self._measure(self._watcher, state.global_step)
        except ManyheadsError as error:
            # A measurement that fails must not cost the user their run.
            warnings.warn(f"no role scores at step {state.global_step}: {error}", stacklevel=1)
            return
        logs.update(best)
        # The trainer has already copied `logs` into its history.
        state.log_history[-1].update(best)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._watcher = None

    def _measure(self, watcher: RoleWatcher, step: int) -> dict[str, float]:
        scores = watcher.scores()
        best = best_scores(scores)
        self.history.append({"step": step, **best, "heads": scores})
        return best
