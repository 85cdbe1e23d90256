import gzip
import io
import random
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.text.decoding import RECORD_LIMIT, decode, open_bytes, whole_lines

WESTERN = "« Déjà vu » at the café — “naïve”, 5 €.\nEr sagte: „Größe, Maß“. ¿Qué año?\n\nHääyö, þjóðin\n"
FILLER = b"plain words\n" * 10_000


def read_lines(path):
    with open_bytes(path) as stream:
        yield from whole_lines(decode(stream, str(path), None), str(path))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_line_endings_and_gzip_change_nothing(file, pipe, encoding, ending):
    content = WESTERN.replace("\n", ending).encode(encoding)
    assert "".join(read_lines(file("a.txt", content))) == WESTERN
    pipe(gzip.compress(content))
    assert list(read_lines(Path("-"))) == WESTERN.splitlines(keepends=True)


@given(
    st.text("aé東😀 \r\n\u2028\x0c"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.integers(2040, 2050),
)
def test_a_long_line_is_whole_wherever_it_was_cut(file, text, encoding, start):
    text = "a" * start + text
    lines = read_lines(file("a.txt", text.encode(encoding)))
    assert list(lines) == list(io.StringIO(text, newline=None))


@given(st.binary())
def test_any_bytes_give_clean_text_or_a_refusal(file, content):
    with suppress(ManyheadsError):
        assert not {"\0", "\r", "\ufeff"} & set("".join(read_lines(file("a.txt", content))))


def test_windows_1252_may_show_itself_late(file):
    assert list(read_lines(file("a.txt", FILLER + "café".encode("cp1252"))))[-1] == "café"


def test_a_byte_that_does_not_fit_the_encoding_is_refused_at_its_line(file):
    with pytest.raises(ManyheadsError, match=r"line 30002 .*save it as UTF-8"):
        list(read_lines(file("a.txt", "café\n".encode() + 3 * FILLER + "café\n".encode("cp1252"))))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Это очень хороший фильм", "cp1251"),
        ("Tento film je příliš dlouhý, ale hrají skvěle", "cp1250"),
        ("To był dobry film, są też słabe strony", "cp1250"),
        ("Ez a film gyönyörű, és a szereplők is kitűnőek voltak.", "cp1250"),
        ("Această poveste este frumoasă şi plină de învăţăminte.", "cp1250"),
        ("これはとても良い映画でした。", "shift_jis"),
        ("这是一部非常好的电影。", "gbk"),
        ("이 영화는 정말 재미있었습니다.", "cp949"),
    ],
)
def test_windows_code_pages_are_detected(file, text, encoding):
    assert list(read_lines(file("a.txt", f"title\n{text}\n".encode(encoding))))[1] == f"{text}\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (random.Random(0).randbytes(5000), "binary"),
        (FILLER + b"a\0", "binary data"),
        (gzip.compress(FILLER)[:-20], "unfinished"),
    ],
    ids=range(3),
)
def test_what_is_not_text_is_refused(file, content, cause):
    with pytest.raises(ManyheadsError, match=cause):
        list(read_lines(file("a.txt", content)))


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(ManyheadsError, match="nothing does not exist"):
        list(read_lines(tmp_path / "nothing"))
    with pytest.raises(ManyheadsError, match="Is a directory"):
        list(read_lines(tmp_path))


def test_a_line_may_reach_the_limit_but_not_pass_it(pipe):
    pipe(b"one\n" + b"a" * RECORD_LIMIT + b"\n")
    assert [len(line) for line in read_lines(Path("-"))] == [4, 64 * 2**20 + 1]
    pipe(b"one\n" + b"a" * RECORD_LIMIT + b"a\n")
    with pytest.raises(ManyheadsError, match="line 2 is longer than 64 MiB"):
        list(read_lines(Path("-")))
