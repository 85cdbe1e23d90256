import csv
import io
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.tables.coref import CorefExample, read_coref

HEADER = "Text\tPronoun\tPronoun-offset\tA\tA-offset\tA-coref\tB\tB-offset\tB-coref\n"
TEXT = '"Zoë met Ann; she left'


def row(first="FALSE", second="TRUE", offset=14):
    return f"{TEXT}\tshe\t{offset}\tZoë\t1\t{first}\tAnn\t9\t{second}\n"


def test_the_right_candidate_may_be_either_and_rows_without_one_are_skipped(file):
    content = HEADER.lower().replace("-", "_") + row() + row("FALSE", "FALSE") + row("1", "0", "14.0")
    assert list(read_coref(file("a.tsv", content))) == [
        CorefExample(TEXT, pronoun=(14, 17), right=(9, 12), wrong=(1, 4)),
        CorefExample(TEXT, pronoun=(14, 17), right=(1, 4), wrong=(9, 12)),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER + row() + row(offset=15), "line 3: at Pronoun-offset 15 the text has 'he ', not 'she'"),
        (HEADER + row(offset=-8), "line 2: Pronoun-offset is '-8'"),
        (HEADER + row("maybe"), "line 2: A-coref is 'maybe'"),
        (HEADER.replace("B-coref", "C") + row(), "no field 'B-coref'"),
        (HEADER + row("FALSE", "FALSE"), "no row where"),
    ],
)
def test_a_malformed_table_is_refused(file, content, cause):
    with pytest.raises(ManyheadsError, match=cause):
        list(read_coref(file("a.tsv", content)))


def test_gap(test_data):
    path = test_data / "data" / "coref" / "gap-validation.tsv"
    rows = [line.split("\t") for line in path.read_text("utf-8").splitlines() if "\tTRUE\t" in line]
    expected = [(cells[1], cells[4] if cells[6] == "TRUE" else cells[7]) for cells in rows]
    assert [(e.text, e.text[slice(*e.right)]) for e in read_coref(path)] == expected


@given(st.lists(st.text('aé東"', min_size=1), min_size=3, max_size=3), st.sampled_from(",;\t"))
def test_written_rows_read_back(file, words, separator):
    first, second, pronoun = words
    text = f"{first}, {second}; {pronoun}"
    row = [text, pronoun, len(text) - len(pronoun), first, 0, False, second, len(first) + 2, True, "x"]
    content = io.StringIO()
    csv.writer(content, delimiter=separator).writerows([[*HEADER.split(), "URL"], row])
    notes = []
    [example] = read_coref(file("a.csv", content.getvalue()), notes=notes)
    assert [text[slice(*span)] for span in (example.wrong, example.right, example.pronoun)] == words
    assert "not used: 'URL'" in notes[0]


def test_padding_and_split_accents_do_not_shift_the_offsets(file):
    saved = " " + unicodedata.normalize("NFD", row())
    assert list(read_coref(file("a.tsv", HEADER + saved))) == list(read_coref(file("b.tsv", HEADER + row())))
