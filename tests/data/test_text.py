from itertools import pairwise

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from manyheads import ManyheadsError
from manyheads.data.corpus import DataOptions, read_corpus, stream_corpus
from manyheads.data.sampling import pieces, spread_evenly, subsample
from manyheads.data.tokenizing import Tokenizing
from manyheads.edit.calibration.splices import spliced
from manyheads.files.text.records import Columns, Record
from manyheads.models.batch import Example
from manyheads.models.generation import sampled_text

from support.tiny import BOS, EOS, prose, tiny_hooked


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_causal_probe_starts_with_exactly_one_bos(family):
    with tiny_hooked(family) as hooked:
        bare = Tokenizing(hooked).token_ids("the cat")
        assert Tokenizing(hooked).encode("the cat").ids == [BOS, *bare]
        assert Tokenizing(hooked).encode("<s>the cat").ids == [BOS, *bare]
        assert Tokenizing(hooked, bos=False).encode("the cat").ids == bare
        passages = read_corpus(hooked, DataOptions(), tokens=256, context=32).examples
        assert {passage.ids.count(BOS) for passage in passages} == {family == "llama"}


def test_an_encoder_keeps_its_frame():
    with tiny_hooked("bert") as hooked:
        ids = Tokenizing(hooked, bos=False).encode("the cat").ids
        assert (ids[0], ids[-1]) == (BOS, EOS)


def test_pieces_of_a_character_are_labelled_by_it():
    with tiny_hooked("gpt2") as hooked:
        tokenizing = Tokenizing(hooked)
        labels = tokenizing.labels(tokenizing.encode("a 東京🙂 the"))
    assert labels == [
        "<s>",
        "a",
        " ",
        "東¹",
        "東²",
        "東³",
        "京¹",
        "京²",
        "京³",
        "🙂¹",
        "🙂²",
        "🙂³",
        "🙂⁴",
        " the",
    ]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=300), st.integers(200, 2000))
def test_thinning_keeps_every_nth_item_within_the_budget(sizes, budget):
    kept, stride = subsample(enumerate(sizes), lambda item: item[1], budget)
    assert kept == list(enumerate(sizes))[::stride]
    assert len(kept) * min(sizes) <= budget + 50


@given(st.lists(st.integers(1, 50), min_size=1, max_size=300), st.integers(50, 2000))
def test_an_even_choice_fits_the_budget_and_spans_the_input(sizes, budget):
    places = spread_evenly(sizes, budget)
    gaps = [later - earlier for earlier, later in pairwise(places)] or [1]
    assert sum(sizes[place] for place in places) <= budget
    assert 1 <= min(gaps) >= max(gaps) - 1
    assert places[-1] >= len(sizes) - len(sizes) / len(places) - 1


@given(st.lists(st.text("ab \n", max_size=400)), st.integers(5, 100))
def test_passages_lose_no_text(lines, characters):
    found = list(pieces((Record(line, running=True) for line in lines), characters))
    assert "".join(passage.text for passage in found) == "".join(lines)
    assert all(len(passage.text) <= characters + 100 for passage in found)


def test_tokens_are_taken_from_all_over_a_long_file_and_held_out_text_is_apart(tmp_path):
    path = tmp_path / "long.txt"
    path.write_text("".join(f"{chr(97 + line * 10 // 20_000)} {line} \n" for line in range(20_000)))
    with tiny_hooked("gpt2") as hooked:
        corpus = read_corpus(
            hooked, DataOptions([path], tokens="1k", context=32), tokens=1, context=1, held_out=256
        )
        calibration, held_out = (
            [hooked.tokenizer.decode(each.ids) for each in part]
            for part in (corpus.examples, corpus.held_out)
        )
    assert (corpus.tokens, len(held_out)) == (1024, 8)
    assert set("abcdefghij") <= set("".join(calibration))
    assert not set(calibration) & set(held_out)


def test_labels_are_numbers_or_names_in_any_case():
    rows = [
        {"text": text, "label": label} for text, label in zip(prose(), ["good", "BAD", 1, -1], strict=False)
    ]
    with tiny_hooked("bert", "ForSequenceClassification", id2label={0: "Bad", 1: "Good"}) as hooked:
        corpus = read_corpus(hooked, DataOptions(rows), tokens=999, context=32)
        assert [example.label for example in corpus.examples] == [1, 0, 1, None]
        with pytest.raises(ManyheadsError, match=r"'fine' is not one of the model's: 0 or Bad, 1 or Good"):
            read_corpus(hooked, DataOptions([{"text": "a", "label": "fine"}]), tokens=999, context=32)


def test_chat_goes_through_the_models_template():
    chat = {"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "hi"}]}
    with tiny_hooked("llama") as hooked:
        hooked.tokenizer.chat_template = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        [example] = read_corpus(hooked, DataOptions([chat]), tokens=99, context=64).examples
        assert hooked.tokenizer.decode(example.ids) == "<s>[user]hello[assistant]hi"


def test_a_splice_keeps_one_frame_and_takes_from_the_texts():
    texts = [Example([BOS, *[token] * 6, EOS]) for token in range(10, 30)]
    splices = spliced([*texts, Example([BOS, 5, EOS, 6, EOS], [0, 0, 0, 1, 1])], 16, 0)
    assert [splice.ids[:2] for splice in splices] == [text.ids[:2] for text in texts]
    assert all(splice.ids[-1] == EOS and min(splice.ids[1:-1]) >= 10 for splice in splices)
    assert any(len(set(splice.ids)) == 4 for splice in splices)


@pytest.mark.parametrize("family", ["gpt_neox", "mistral"])
def test_sampled_text_follows_the_models_own_distribution(family):
    with tiny_hooked(family) as hooked:
        hooked.model.get_output_embeddings().weight.mul_(1e4)  # so sharp that sampling is greedy
        [written] = sampled_text(hooked, [[7, 8, 9]], torch.full((1, 16), 0.5))
        greedy = hooked.model(torch.tensor([written])).logits[0].argmax(-1).tolist()
    assert written == [7, 8, 9, *greedy[2:-1]]


@pytest.mark.parametrize(
    ("names", "expected", "noted"),
    [
        (["positive", "negative"], [1, 0], False),
        (["pos", "neg"], [1, 0], False),
        (["awful", "great"], [0, 1], True),
        (["positive", "other"], None, False),
    ],
)
def test_a_data_sets_classes_are_matched_by_name(names, expected, noted):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    options = DataOptions(datasets.Dataset.from_dict({"text": ["one", "two"], "label": [0, 1]}, features))
    with tiny_hooked("bert", "ForSequenceClassification", id2label={0: "NEGATIVE", 1: "POSITIVE"}) as hooked:
        if expected is None:
            with pytest.raises(ManyheadsError, match="classes are 'positive', 'other'"):
                read_corpus(hooked, options, tokens=99, context=32)
            return
        corpus = read_corpus(hooked, options, tokens=99, context=32)
    assert [example.label for example in corpus.examples] == expected
    assert any("taken in order" in note for note in corpus.notes) == noted


def test_token_ids_are_cut_into_passages_and_otherwise_left_alone():
    ids = [10 + index % 90 for index in range(100)]
    with tiny_hooked("llama") as hooked:
        corpus = read_corpus(hooked, DataOptions([{"input_ids": ids, "label": 1}]), tokens=999, context=8)
        assert [token for example in corpus.examples for token in example.ids] == ids
        assert corpus.notes == ["The column 'label' was not used, as the model is a causal language model."]
        with pytest.raises(ManyheadsError, match=r"data\[0\] has the token id 999999"):
            read_corpus(hooked, DataOptions([[1, 999_999]]), tokens=99, context=8)


def test_tool_calls_reach_the_model_whether_or_not_its_template_knows_them():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    options = DataOptions(
        [{"messages": [{"role": "assistant", "tool_calls": [call]}], "tools": '[{"name": "add"}]'}]
    )
    with tiny_hooked("llama") as hooked:
        hooked.tokenizer.chat_template = (
            "<s>{{ tools[0].name }} {{ messages[0].tool_calls[0].function.arguments.a }}"
        )
        corpus = read_corpus(hooked, options, tokens=99, context=64)
        assert (hooked.tokenizer.decode(corpus.examples[0].ids), corpus.notes) == ("<s>add 1", [])
        hooked.tokenizer.chat_template = "<s>{{ messages[0].content }}"
        corpus = read_corpus(hooked, options, tokens=99, context=64)
        assert hooked.tokenizer.decode(corpus.examples[0].ids) == '<s>{"name": "add", "arguments": {"a": 1}}'
        assert len(corpus.notes) == 2


def test_an_encoder_decoder_is_given_the_prompt_and_produces_the_reply():
    with tiny_hooked("t5") as hooked:
        rows = [{"instruction": "the cat", "output": "the dog"}], [{"source": "the cat", "target": "the dog"}]
        chat, plain = (
            read_corpus(hooked, DataOptions(data), tokens=99, context=32).examples for data in rows
        )
    assert chat == plain


def test_streaming_gives_all_of_the_input_in_order():
    texts = [f"the cat {number}" for number in range(70)]
    notes = []
    with tiny_hooked("gpt2") as hooked:
        parts = stream_corpus(
            hooked, DataOptions([{"text": text, "id": 1} for text in texts]), notes, context=32
        )
        assert [hooked.tokenizer.decode(example.ids) for part in parts for example in part] == texts
        assert (
            "no --data"
            in read_corpus(hooked, DataOptions(columns=Columns("a")), tokens=8, context=8).notes[0]
        )
    assert notes == ["From the data, read 'text' as the text. Not used: 'id'."]
