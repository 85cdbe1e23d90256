"""The small models' checkpoints, tokenizers and data."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from manyheads.files.text.records import Record, read_records
from manyheads.models.batch import UNSCORED
from manyheads.training.llama import byte_tokenizer, copy_into_llama, empty_llama, save_checkpoint
from manyheads.training.recipes import RECIPES
from manyheads.training.tasks import induction_data, lookup_data
from manyheads.training.text import byte_passages, text_data
from manyheads.training.transformer import Architecture, SmallTransformer


@pytest.mark.parametrize(
    ("heads", "kv_heads", "d_mlp", "rope_base"), [(4, 4, 0, 1e4), (4, 1, 24, 1e4), (8, 2, 0, None)]
)
def test_the_saved_llama_gives_the_same_logits(heads, kv_heads, d_mlp, rope_base, tmp_path):
    torch.manual_seed(0)
    shape = Architecture(258, 64, 2, 16, heads, kv_heads, d_mlp, rope_base)
    model, llama = SmallTransformer(shape), empty_llama(shape)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    copy_into_llama(model, llama)
    save_checkpoint(llama, byte_tokenizer(), tmp_path)

    text = "Grüße aus 東京, dear reader .\n🙂"
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    assert ids[0].tolist() == [tokenizer.bos_token_id, *(byte + 2 for byte in text.encode())]
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == text
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    torch.testing.assert_close(logits, model(ids), atol=2e-5, rtol=1e-5)


def test_induction_sequences_repeat_distinct_tokens_at_varying_lengths():
    batch = next(induction_data().batches(400, seed=0))
    assert torch.equal(batch.ids[:, 1:], batch.targets[:, :-1])
    lengths = [len(set(row)) for row in batch.targets.tolist()]
    assert set(lengths) == set(range(8, 32))
    assert all(
        row[length:] == row[:-length] for row, length in zip(batch.targets.tolist(), lengths, strict=True)
    )


def test_lookup_answers_follow_from_the_facts():
    training_data = lookup_data()
    words = training_data.tokenizer.convert_ids_to_tokens
    for ids, targets in zip(
        training_data.held_out.ids.tolist(), training_data.held_out.targets.tolist(), strict=True
    ):
        value_of = dict(fact.split("=") for fact in words(ids[1:13]))
        assert targets[:13] == [UNSCORED] * 13
        assert words(targets[13:]) == [
            value_of[first] + value_of[second] for first, second, _ in words(ids[13:])
        ]


@pytest.mark.parametrize("seed", [0, 1, 2**31, 2**32 - 1])
def test_no_seed_trains_on_the_scored_sequences(seed):
    training_data = induction_data()
    assert not (next(training_data.batches(64, seed)).ids == training_data.held_out.ids)[:, :8].all(1).any()


def rows(windows):
    return [bytes(row) for row in windows.tolist()]


@given(lines=st.integers(10, 600), copies=st.integers(1, 3), budget=st.integers(8, 3000))
def test_held_out_windows_are_never_trained_on(lines, copies, budget):
    records = [Record(f"{number:07}\n", running=True) for number in range(lines)] * copies
    training, held_out = byte_passages(records, 8, budget)
    assert len(held_out) == lines // 10 and 0 < training.numel() <= budget
    assert not set(rows(training)) & set(rows(held_out))


def test_a_small_budget_is_spread_over_the_whole_text():
    training, _ = byte_passages((Record(f"{number:07}\n", running=True) for number in range(50_000)), 8, 80)
    assert [int(row) // 5000 for row in rows(training)] == list(range(10))


def test_rows_and_chats_become_lines_of_bytes_that_the_tokenizer_reads_back():
    chat = {"messages": [{"role": "user", "content": "Wo ist"}, {"role": "assistant", "content": "東京?"}]}
    training_data = text_data(
        read_records(["A first record.", "And the second.", chat]), RECIPES["text"], 15, 100
    )
    targets = torch.cat([training_data.held_out.targets, next(training_data.batches(20, seed=0)).targets])
    found = {training_data.tokenizer.decode(row) for row in targets}
    assert found == {"A first record.", "\nAnd the second", ".\nWo ist\n東京"}
