import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import manyheads
from manyheads import ManyheadsError
from manyheads.analysis.examples.places import shortened
from manyheads.analysis.inspection import Passage
from manyheads.api.examples import examples
from manyheads.data.tokenizing import Tokenizing
from manyheads.models.batch import Example
from manyheads.report.plots.figures import png_of

from support.hand_built import hand_built
from support.tiny import prose, tiny_folder, tiny_hooked, tiny_model, tiny_tokenizer

REPEATED = "The keeper fed the zebu and the kea. Next day she fed the zebu and the kea."


def test_examples_equal_masking_the_head_in_the_models_own_eager_pass():
    model, tokenizer, text = tiny_model("llama", backend="eager"), tiny_tokenizer("llama"), prose()[0][:150]
    found = examples(model, tokenizer=tokenizer, head="L1H2", data=[text], top=5)

    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        intact = model(ids, output_attentions=True)
        with manyheads.mask(model, "L1H2", ablation="mean", tokenizer=tokenizer, data=[text]):
            without = model(ids).logits[0].log_softmax(-1)
    before = intact.logits[0].log_softmax(-1)
    rises = (before - without)[:-1].gather(1, ids[0, 1:, None])[:, 0]
    queries = (rises[2:].topk(5).indices + 2).tolist()
    assert found.tokens == ids.shape[1]
    for example, query in zip(found.examples, queries, strict=True):
        attention, key = intact.attentions[1][0, 2, query, 1:].max(0)
        assert (example.effect, example.attention) == pytest.approx(
            (rises[query].item(), attention.item()), abs=1e-4
        )
        tokens = [tokenizer.decode(ids[0, position]) for position in (query, key + 1, query + 1)]
        assert [example.query, example.key, example.answer] == tokens
        gains = before[query].exp() - without[query].exp()
        moved = [tokenizer.decode(token).replace("\ufffd", "·") for token in (gains.argmax(), gains.argmin())]
        assert [example.promotes[0], example.suppresses[0]] == moved
        assert example.text in "<s>" + text
        assert example.text[slice(*example.query_span)] == example.query
        assert example.text[slice(*example.key_span)] == example.key


def test_hand_built_heads_look_where_they_were_built_to_here_and_in_a_census():
    settings = {"tokenizer": tiny_tokenizer(), "data": [REPEATED]}
    found = examples(hand_built(), head="L1H0", top=3, **settings)
    assert [example.key for example in found.examples] == [example.answer for example in found.examples]
    assert found.to_frame()["effect"].tolist() == [example.effect for example in found.examples]
    figure = found.plot()
    assert [bar.get_width() for bar in figure.axes[0].patches] == found.to_frame()["effect"].tolist()
    assert png_of(figure)

    passages = manyheads.inspect(hand_built(), **settings, show_data=True)._inspection.measured.examples
    by_id = {str(head): found for head, found in passages.items()}
    assert (len(by_id["L1H0"]), by_id["L1H3"]) == (3, [])
    assert {passage.query - passage.key for passage in by_id["L0H0"]} == {1}


@pytest.mark.parametrize(("family", "head"), [("gpt2", "L1H0"), ("bert", "L1H0"), ("t5", "cross.L1H0")])
def test_the_key_is_never_a_sink(family, head):
    """GPT-2's passages have no start token, so their first word is the sink."""
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    sinks = {tokenizer.decode(token) for token in tokenizer.all_special_ids} - {tokenizer.mask_token}

    def resting(pattern):
        on_sink = torch.zeros_like(pattern)
        on_sink[..., -1 if family == "t5" else 0] = 1
        return 0.9 * on_sink + 0.1 * pattern

    with manyheads.patch(model, {head: resting}, site="pattern"):
        found = examples(model, tokenizer=tokenizer, head=head, data=[REPEATED], top=8).examples
    assert found
    assert all(example.attention <= 0.1 and example.key not in sinks for example in found)


def test_a_long_stream_is_read_to_its_end_without_being_held(monkeypatch):
    # The time estimate reads a fixed number of tokens ahead, which would cover all of this stream.
    monkeypatch.setattr("manyheads.api.examples._TOKENS_AHEAD", 10)
    held = []

    def rows():
        for number in range(400):
            if number in (100, 399):
                held.append(sum(type(thing) is Example for thing in gc.get_objects()))
            yield "No word comes twice."
        yield REPEATED

    found = examples(hand_built(), tokenizer=tiny_tokenizer(), head="L1H0", data=rows(), top=1)
    assert "zebu" in found.examples[0].text
    assert held[1] <= held[0] + 32


@pytest.mark.parametrize(
    ("family", "auto", "options", "head"),
    [
        ("bert", None, {}, "L0H1"),
        ("t5", None, {}, "enc.L1H0"),
        ("t5", None, {}, "cross.L0H3"),
        ("bert", "ForSequenceClassification", {}, "L1H1"),
        ("bert", "ForSequenceClassification", {"num_labels": 1}, "L0H0"),
        ("bert", "ForTokenClassification", {}, "L0H0"),
        ("distilbert", "ForQuestionAnswering", {}, "L0H0"),
    ],
)
def test_every_kind_of_model_has_examples(family, auto, options, head):
    texts = [line[:30] for line in prose()[:3]]
    model = tiny_model(family, auto, **options)
    found = examples(model, tokenizer=tiny_tokenizer(family), head=head, data=texts, top=3)
    effects = [example.effect for example in found.examples]
    assert (len(effects), effects) == (3, sorted(effects, reverse=True))
    assert all(example.text[slice(*example.key_span)] == example.key for example in found.examples)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_the_command_prints_users_text_as_text_and_refuses_bad_input(cli, tmp_path):
    folder = tiny_folder(tmp_path / "model", "gpt2")
    (tmp_path / "mine.txt").write_text("<b>Tokyo</b> is 東京 \x1b[31m in Japanese.", encoding="utf-8")
    arguments = "examples", folder, "--data", "mine.txt"
    result = cli(*arguments, "--head", "1.0", "--top", 100, "--json").json
    assert {"text", "query", "key", "attention", "effect"} <= set(result["examples"][0])
    assert "東" in {example["query"] for example in result["examples"]}
    printed = cli(*arguments, "--head", "L1H0", "--top", 100).out
    assert "«東»" in printed
    assert "\x1b" not in printed
    assert "<b>" not in examples(folder, head="L1H0", data=tmp_path / "mine.txt", top=100)._repr_html_()
    assert "no head L9H9" in cli(*arguments, "--head", "L9H9").error
    assert "one head" in cli(*arguments, "--head", "L0H0", "--head", "L0H1").error
    with pytest.raises(ManyheadsError, match="no task head"):
        examples(tiny_model("gpt2", "Base"), tokenizer=tiny_tokenizer(), head="L0H0")


@pytest.fixture(scope="module")
def tokenizing():
    with tiny_hooked("gpt2") as hooked:
        return Tokenizing(hooked)


@settings(max_examples=25)
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\ufffd"), max_size=12))
def test_pieces_join_to_their_text(tokenizing, text):
    assert "".join(tokenizing.pieces(tokenizing.token_ids(text))) == text


@given(st.integers(0, 59), st.integers(0, 59))
def test_shortening_keeps_the_query_and_the_key(query, key):
    short = shortened(Passage(list(map(str, range(60))), query, key, 1.0, 1.0, []))
    assert (short.tokens[short.query], short.tokens[short.key]) == (str(query), str(key))
    assert abs(short.query - short.key) <= 13
