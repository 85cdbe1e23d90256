import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import manyheads
from manyheads import ManyheadsError, RoleCallback

from support.tiny import VOCABULARY, tiny_model, tiny_tokenizer

ROLES = "previous_token", "duplicate_token", "induction"


def trainer_for(folder, family="gpt2", callbacks=None, tokenizer=True, **settings):
    ids = torch.randint(4, VOCABULARY, (16, 12), generator=torch.Generator().manual_seed(0))
    defaults = {"max_steps": 4, "logging_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
    arguments = TrainingArguments(
        folder, use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True, **defaults | settings
    )
    return Trainer(
        tiny_model(family),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in ids],
        processing_class=tiny_tokenizer(family) if tokenizer else None,
        data_collator=torch.utils.data.default_collate,
        callbacks=callbacks,
    )


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_it_logs_the_scores_that_inspect_gives(tmp_path, family):
    callback = RoleCallback()
    trainer = trainer_for(tmp_path, family, [callback])
    trainer.train()
    logged = [row for row in trainer.state.log_history if "induction" in row]
    assert [row["step"] for row in logged] == [2, 4] and all("loss" in row for row in logged)
    assert [row["step"] for row in callback.history] == [0, 2, 4]
    assert callback.history[0]["induction"] != callback.history[-1]["induction"]

    census = manyheads.inspect(trainer.model, tokenizer=trainer.processing_class, tokens=32)
    for role in ROLES:
        expected = {head.id: head.scores[role] for head in census.heads}
        assert callback.history[-1]["heads"][role] == pytest.approx(expected)
        assert logged[-1][role] == pytest.approx(max(expected.values()))


@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}])
def test_training_with_dropout_ends_on_the_very_same_weights(tmp_path, settings):
    weights = []
    for callbacks in (None, [RoleCallback()]):
        trainer = trainer_for(tmp_path, callbacks=callbacks, logging_steps=1, **settings)
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_attached_it_reaches_reporters_that_came_first(tmp_path):
    reported = []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "induction" in logs:
                reported.append(state.global_step)

    trainer = trainer_for(tmp_path, callbacks=[Reporter()], tokenizer=False, logging_steps=1, max_steps=6)
    RoleCallback(tokenizer=tiny_tokenizer(), every=3).attach(trainer)
    trainer.train()
    assert reported == [3, 6]


def test_a_missing_tokenizer_is_reported_before_the_first_step(tmp_path):
    trainer = trainer_for(tmp_path, callbacks=[RoleCallback()], tokenizer=False)
    with pytest.raises(ManyheadsError, match="tokenizer="):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_model_that_diverges_gets_a_warning_and_trains_on(tmp_path):
    trainer = trainer_for(tmp_path, callbacks=[RoleCallback()], learning_rate=1e30)
    with pytest.warns(UserWarning, match="no role scores at step"):
        trainer.train()
    assert trainer.state.global_step == 4
