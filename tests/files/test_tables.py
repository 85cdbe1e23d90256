"""Every tabular form of the same three reviews gives the same records."""

import csv
import gzip
import io
import json
from contextlib import suppress
from pathlib import Path

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.tables.json_rows import read_json
from manyheads.files.text.records import Columns, Record, read_records

ROWS = [("A café, très bon", 1), ('He said "no"; twice', 0), ("two\nlines", 1)]
RECORDS = [Record(text, label=str(label)) for text, label in ROWS]
DICTS = [{"text": text, "label": label} for text, label in ROWS]
HEADER = ("text", "label")


def table(rows, **dialect):
    content = io.StringIO()
    csv.writer(content, **dialect).writerows(rows)
    return content.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def texts(path, **columns):
    return [record.text for record in read_records(path, Columns(**columns))]


FORMS = {
    "clean.csv": table([HEADER, *ROWS]),
    "semicolons.csv": "sep=;\n" + table([HEADER, *ROWS], delimiter=";"),
    "title.csv": table([["Review"], ["Source", "survey, 2024"], [], HEADER, *ROWS]),
    "empty-rows.csv": table([HEADER, [], ROWS[0], ["", ""], *ROWS[1:], [" "]]),
    "headers.csv": table([(" Review Text ", "LABEL"), *ROWS], quoting=csv.QUOTE_ALL),
    "joined.csv": table([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "index.csv": table([("", *HEADER, ""), *((i, text, float(n), "") for i, (text, n) in enumerate(ROWS))]),
    "spaced.csv": 'label, text\n1, "A café, très bon"\n0, He said "no"; twice\n1, "two\nlines"\n',
    "quoted.tsv": table([HEADER, *ROWS], delimiter="\t"),
    "unicode-text.tsv": table([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "lines.jsonl": "\n\n".join(map(json.dumps, DICTS)),
    "lines.json": "\n".join(map(json.dumps, DICTS)),
    "array.json": json.dumps(DICTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": DICTS}),
    "columns.json": json.dumps(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in DICTS)) for name in HEADER}),
    "split.json": json.dumps({"columns": HEADER, "data": ROWS}),
    "sheets.xlsx": workbook(about=[["Notes"]], a=[["Reviews"], [], HEADER, ROWS[0]], b=[HEADER, *ROWS[1:]]),
    "plain.parquet": parquet(DICTS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records(file, name):
    path = file(name, FORMS[name])
    assert list(read_records(path)) == RECORDS
    assert list(read_records(file(f"{name}.gz".upper(), gzip.compress(path.read_bytes())))) == RECORDS


@pytest.mark.parametrize(
    "name",
    ["clean.csv", "quoted.tsv", "lines.jsonl", "array.json", "sheets.xlsx", "plain.parquet"],
)
def test_standard_input_is_known_by_its_content(file, pipe, name):
    pipe(file(name, FORMS[name]).read_bytes())
    assert list(read_records(Path("-"))) == RECORDS


@settings(max_examples=100)
@given(
    st.lists(st.text('aé ,;|"\n', min_size=1, max_size=8).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([1, -1]),
)
def test_what_the_csv_module_writes_reads_back(file, written, separator, quoting, order):
    rows = [row[::order] for row in [HEADER, *((text, 1) for text in written)]]
    assert texts(file("a.csv", table(rows, delimiter=separator, quoting=quoting))) == written


@given(st.lists(st.text('a ,"', max_size=6).filter(str.strip), max_size=5), st.sampled_from([1, -1]))
def test_quotes_in_an_unquoted_tsv_are_just_characters(file, written, order):
    written = [*written, 'a 5" screen']
    rows = [HEADER, *((text, "1") for text in written)]
    assert texts(file("a.tsv", "".join("\t".join(row[::order]) + "\n" for row in rows))) == written


def test_unbalanced_quotes_do_not_join_tsv_rows(file):
    assert texts(file("a.tsv", 'label\ttext\n1\t"open\n0\tplain\n1\tclose"\n')) == [
        '"open',
        "plain",
        'close"',
    ]


def test_a_single_column_needs_no_quotes_round_its_commas(file):
    assert texts(file("a.csv", 'text\nyes, and no\n"a ""b"", c"\n')) == ["yes, and no", 'a "b", c']


@settings(max_examples=30)
@given(st.lists(st.text() | st.floats(allow_nan=False) | st.none()), st.integers(1, 30))
def test_json_cut_anywhere_reads_back(values, size):
    for content in (json.dumps(values), json.dumps(values, indent=1)):
        content = " " * (2**16 - size) + content  # The first try at parsing comes after so many characters.
        pieces = iter([" ", content[: 2**16], *content[2**16 :]])
        assert [row.cells for row in read_json(pieces, "a", ())] == values


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from([*'{}[]:,;\t\n" 1a', "text", '"text":', '"label":', '"messages":', "null"])),
    st.sampled_from(["a.csv", "a.json", "a.txt", "a.conllu"]),
)
def test_any_content_gives_text_or_a_refusal(file, parts, name):
    with suppress(ManyheadsError):
        assert any(text.strip() for text in texts(file(name, "".join(parts))))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'text,label\n"a\nb",1\nyes, no,1\n', "line 4 has 3 cells, but the header has 2"),
        ("a.csv", "text,label\nbroken\nline,1\n", "line 2 ends before the column 'label'"),
        ("a.csv", 'text,label\nfine,1\n"cut off', "line 3 has a quote that is not closed"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "good,1\nbad,0\n", "add a header row"),
        ("a.csv", "A good film.\nA bad one.\n", "add a header row"),
        ("a.csv", "text,label\n", "holds no text"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": oops}\n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b"\n{"text": "c"}\n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}\n', "line 2: 'text' holds half of a character"),
        ("a.jsonl", '{"text": ["a", "b"], "id": 1}\n', "'text' holds a list"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 is not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.docx", b"PK\x03\x04\x14\0\0\0word/document.xml", "binary data"),
        ("a.xlsx", FORMS["sheets.xlsx"][:2000], "damaged"),
        ("a.parquet", FORMS["plain.parquet"][:-9], "damaged"),
    ],
    ids=range(17),
)
def test_malformed_tables_are_refused_with_the_place_and_the_cause(file, name, content, cause):
    with pytest.raises(ManyheadsError, match=cause):
        texts(file(name, content))


def test_the_limit_holds_for_a_record_of_several_lines(file):
    with pytest.raises(ManyheadsError, match="longer than 64 MiB"):
        texts(file("a.json", '[{{"text": "{0}",\n"b": "{0}"}}]'.format("a" * 2**25)))


def test_no_row_with_text_is_dropped(file):
    written = ["text", "Question", "NA", "null", "# note", "Total!", "Total"]
    assert texts(file("a.csv", table([HEADER, *((text, 1) for text in written)]))) == written
    assert texts(file("a.csv", table([["text"], *([text] for text in written)]))) == written
    assert texts(file("a.csv", "text\nquestion;answer\n")) == ["question;answer"]
    assert texts(file("a.csv", "Our reviews\n\ntext\nfine\n")) == ["fine"]


def test_one_space_after_a_separator_belongs_to_it_and_a_second_is_text(file):
    assert texts(file("a.csv", 'label, text\n1,  Mary\n0, "a,  b\nc, d"\n')) == [" Mary", "a,  b\nc, d"]


def test_a_header_may_hold_a_line_break(file):
    assert list(read_records(file("a.csv", table([("Review\ntext", "Gold\r\nlabel"), *ROWS])))) == RECORDS


@pytest.mark.parametrize("header", [HEADER, HEADER[:1]])
def test_spreadsheet_errors_and_uncalculated_formulas_are_not_text(file, header):
    rows = [row[: len(header)] for row in [HEADER, ("good", 1), ("#N/A", 0), ("=A2&A2", 0), ("bad", 0)]]
    notes = []
    records = list(read_records(file("a.xlsx", workbook(data=rows, other=[["x"]])), notes=notes))
    assert [record.text for record in records] == ["good", "bad"]
    assert "not read: 'other'" in notes[0]
    assert "skipped: 2" in notes[1]
    assert texts(file("a.csv", table(rows))) == ["good", "=A2&A2", "bad"]


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "b.csv": lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "a.tsv.gz": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16", quoting=csv.QUOTE_ALL),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, force_ascii=False),
    "a.json": lambda frame, path: frame.to_json(path),
    "b.json": lambda frame, path: frame.to_json(path, orient="split"),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}
WORDS = [
    "text",
    "label",
    "Total",
    "NA",
    "1",
    "é",
    "東京",
    "😀",
    " ",
    ",",
    ";",
    "|",
    '"',
    "'",
    "\n",
    "#",
    "\\",
]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=6).map("".join).filter(str.strip)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=15)
@given(rows=st.lists(st.tuples(TEXTS, TEXTS, st.integers(0, 2)), min_size=1, max_size=4))
def test_what_pandas_writes_reads_back(file, name, rows):
    path = file(name, "")
    WRITERS[name](pandas.DataFrame(rows, columns=["premise", "hypothesis", "label"]), path)
    assert [(r.text, r.pair, int(r.label)) for r in read_records(path)] == rows
