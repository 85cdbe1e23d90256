import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from manyheads import ManyheadsError
from manyheads.data.prompts import tokenize_prompts
from manyheads.data.tokenizing import Tokenizing
from manyheads.files.text.prompts import read_prompts
from manyheads.models.model import HookedModel

from support.tiny import tiny_model, tiny_tokenizer

MODEL = tiny_model("llama")


def tokenize(tokenizer=None, **row):
    hooked = HookedModel(MODEL, tokenizer or tiny_tokenizer(), "tiny")
    [prompt], notes = tokenize_prompts(Tokenizing(hooked), read_prompts([row]))
    return prompt, " ".join(notes)


def sentencepiece_like():
    """It puts a space before every text, and knows "walk", "walking", "walked" and "talk" as words."""
    pieces = ["<s>", "▁", "\n", "ing", "ed", "s"]
    pieces += [f"▁{word}" for word in ("we", "walk", "walking", "walked", "talk", "ing", "ed", "s")]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


def test_a_space_at_the_end_of_a_prompt_goes_to_the_answers():
    found, notes = tokenize(prompt="It was in ", corrupt="It was of ", answer="a", wrong="the")
    expected, no_notes = tokenize(prompt="It was in", corrupt="It was of", answer=" a", wrong=" the")
    for one, other in ((found, expected), (found.corrupt, expected.corrupt)):
        assert (one.example, one.answer, one.wrong) == (other.example, other.answer, other.wrong)
    assert "ends in a space" in notes
    assert "prompts[0]" in notes
    assert not no_notes


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"answer": " a", "wrong": "the"}, "the same leading space"),
        ({"answer": "a", "wrong": " the"}, "the same leading space"),
        ({"answer": [" a", " of"], "wrong": ["the"]}, "the same leading space"),
        ({"answer": "a", "wrong": "b"}, "no space"),
        ({"prompt": "Answer:", "answer": "a", "wrong": "b"}, "no space"),
        ({"prompt": "It was in "}, "ends in a space"),
        ({"corrupt": "It was of "}, "ends in a space"),
        ({"answer": " a "}, "ends in a space"),
        ({"corrupt": "It was in"}, "same tokens as the clean"),
        ({"answer": [" a", " a house"]}, "counted twice"),
    ],
)
def test_what_looks_unmeant_gets_a_note(row, note):
    assert note in tokenize(**{"prompt": "It was in", "answer": " a", "wrong": " the"} | row)[1]


def test_a_space_after_only_one_form_of_the_prompt_is_refused():
    with pytest.raises(ManyheadsError, match="only one of the prompt and the corrupt ends in a space"):
        tokenize(prompt="It was in ", corrupt="It was of", answer="a", wrong="the")


@pytest.mark.parametrize(
    ("row", "context", "answers"),
    [
        ({"prompt": "we talk", "wrong": "ed"}, ["▁we", "▁talk"], ["ing", "ed"]),
        ({"prompt": "we walk", "wrong": "ed"}, ["▁we"], ["▁walking", "▁walked"]),
        ({"prompt": "we walk", "wrong": "s"}, ["▁we", "▁walk"], ["ing", "s"]),
        ({"prompt": "we walk", "corrupt": "we talk", "wrong": "ed"}, ["▁we", "▁walk"], ["ing", "ed"]),
    ],
)
def test_an_answer_that_finishes_a_word_is_not_scored_as_a_new_one(row, context, answers):
    tokenizer = sentencepiece_like()
    prompt, notes = tokenize(tokenizer, answer="ing", **row)
    assert tokenizer.convert_ids_to_tokens(prompt.example.ids[1:]) == context
    assert tokenizer.convert_ids_to_tokens([prompt.answer, prompt.wrong]) == answers
    assert "end of that word" in notes


@pytest.mark.parametrize(
    ("text", "mark", "before"),
    [
        ("Anna met Ann, and Ann left", "Ann", "Anna met Ann"),
        ("Anna met Ann, and Ann left", ["Ann", 2], "Anna met Ann, and Ann"),
        ("Anna met Ann, and Ann left", ["Ann", -1], "Anna met Ann, and Ann"),
        ("Anna met Ann, and Ann left", ",", "Anna met Ann,"),
        ("in New York's sea", " New York", "in New York"),
        ("東京と大阪は", "大阪", "東京と大阪"),
    ],
)
def test_a_mark_is_the_last_token_of_a_whole_word(text, mark, before):
    prompt, _ = tokenize(prompt=text, answer=" a", marks={"X": mark})
    assert tiny_tokenizer().decode(prompt.example.ids[1 : prompt.marks["X"] + 1]) == before
    assert prompt.marks["END"] == len(prompt.example) - 1


def test_a_mark_counts_only_the_words_that_the_user_wrote():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "the rule\n{% for turn in messages %}{{ turn.content }}\n{% endfor %}the reply"
    row = {"messages": [{"role": "user", "content": "in the sea"}], "answer": " a"}
    prompt, _ = tokenize(tokenizer, **row, marks={"X": "the"})
    assert tokenizer.decode(prompt.example.ids[: prompt.marks["X"] + 1]) == "the rule\nin the"
    with pytest.raises(ManyheadsError, match="occurrence 2 of the word 'the', and the prompt has 1"):
        tokenize(tokenizer, **row, marks={"X": ["the", 2]})


def test_a_chat_ends_where_the_assistant_writes():
    tokenizer = tiny_tokenizer()
    turns = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "It was in"}]
    with pytest.raises(ManyheadsError, match="no chat template"):
        tokenize(tokenizer, messages=turns, answer=" a", wrong=" the")
    tokenizer.chat_template = (
        "{% for turn in messages %}{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    asked, _ = tokenize(tokenizer, messages=turns[:1], corrupt="When?", answer="a", wrong="b")
    begun, _ = tokenize(tokenizer, messages=turns, corrupt=turns[::-1] + turns[1:], answer=" a", wrong=" the")
    assert tokenizer.decode(asked.example.ids) == "user\nWhere?</s>assistant\n"
    assert tokenizer.decode(asked.corrupt.example.ids) == "user\nWhen?</s>assistant\n"
    assert tokenizer.decode(begun.example.ids) == "user\nWhere?</s>assistant\nIt was in"
