import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.text.records import Record, read_records
from manyheads.files.text.treebank import Sentence, read_treebank


def word(index, form, head="_", relation="_", misc="_"):
    return f"{index}\t{form}\t_\t_\t_\t_\t{head}\t{relation}\t_\t{misc}\n"


TREEBANK = "".join(
    [
        "# newdoc\n\n# text = ignored\n",
        word("1-2", "Don't", misc="SpaceAfter=No"),
        word(1, "Do", 0, "root"),
        word(2, "n't", 1, "advmod"),
        word("2.1", "go"),
        word(3, "!", 1, "punct"),
        "\n",
        word("1-2", "im"),
        word(1, "in", 3, "case"),
        word(2, "dem", 3, "det:art"),
        word(3, "New York", 0, "root"),
    ]
)


def test_multiword_tokens_and_empty_nodes(file):
    path = file("a.conllu", TREEBANK)
    assert list(read_treebank(path)) == [
        Sentence(
            ("Do", "n't", "!"), (-1, 0, 0), ("root", "advmod", "punct"), "Don't!", ((0, 2), (2, 5), (5, 6))
        ),
        Sentence(
            ("in", "dem", "New York"),
            (2, 2, -1),
            ("case", "det:art", "root"),
            "im New York",
            ((0, 2), (0, 2), (3, 11)),
        ),
    ]
    assert list(read_records(path)) == [Record("Don't!"), Record("im New York")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 b _ _ _ _ 1 dep _ _\n", "either tabs or two spaces"),
        (word("x", "b", 1, "dep"), "not a valid ID"),
        (word(1, "b", 0, "root"), "word 2 is due"),
        (word(2, "b", 9, "dep"), "HEAD 9"),
        (word(2, "b", 2, "dep"), "HEAD 2"),
        (word(2, "b", "x", "dep"), "head"),
        (word(2, "b"), "no HEAD"),
        (word("2-3", "bc") + word(2, "b", 1, "dep"), "a range covers"),
    ],
)
def test_a_malformed_line_is_refused_by_its_number(file, line, cause):
    with pytest.raises(ManyheadsError, match=f"line 3.*{cause}"):
        list(read_treebank(file("a.conllu", "# sent_id = 1\n" + word(1, "a", 0, "root") + line)))


@pytest.mark.parametrize("name", ["en_ewt-ud-dev.conllu", "de_gsd-ud-test.conllu"])
def test_real_treebanks_give_the_text_that_they_state(test_data, name):
    path = test_data / "data" / "ud" / name
    stated = [line[9:] for line in path.read_text("utf-8").split("\n") if line.startswith("# text = ")]
    assert [sentence.text for sentence in read_treebank(path)] == stated


@given(
    st.lists(
        st.lists(st.tuples(st.text("aé東#_=", min_size=1), st.booleans()), min_size=1, max_size=5),
        min_size=1,
        max_size=3,
    )
)
def test_written_sentences_read_back(file, sentences):
    def lines(sentence):
        for index, (form, joined) in enumerate(sentence):
            yield word(index + 1, form, index, "dep", "SpaceAfter=No" if joined else "_")

    path = file("a.conllu", "\n".join("".join(lines(sentence)) for sentence in sentences))
    for found, sentence in zip(read_treebank(path), sentences, strict=True):
        assert [found.text[start:end] for start, end in found.spans] == [form for form, _ in sentence]
        assert found.governors == tuple(range(-1, len(sentence) - 1))
