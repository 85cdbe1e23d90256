import gzip
import random
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.errors import ManyheadsError
from manyheads.files.decoding import RECORD_LIMIT, decode, read_lines, read_text

WESTERN = "« Déjà vu » at the café — “naïve”, 5 €.\nEr sagte: „Größe, Maß“. ¿Qué año?\n\nHääyö, þjóðin\n"
FILLER = b"plain words\n" * 10_000


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_line_endings_and_gzip_change_nothing(file, pipe, encoding, ending):
    content = WESTERN.replace("\n", ending).encode(encoding)
    assert read_text(file("a.txt", content), limit=1000) == WESTERN
    pipe(gzip.compress(content))
    assert list(read_lines(Path("-"))) == WESTERN.splitlines(keepends=True)


@given(st.text("aé東😀 \r\n\u2028\x0c"), st.sampled_from(["utf-8-sig", "utf-16"]), st.integers(1, 5))
def test_a_cut_between_any_two_bytes_changes_nothing(text, encoding, size):
    content = text.encode(encoding)
    pieces = [content[:4]] + [content[i : i + size] for i in range(4, len(content), size)]
    assert "".join(decode(iter(pieces), "a")) == text.replace("\r\n", "\n").replace("\r", "\n")


@given(st.binary())
def test_any_bytes_give_clean_text_or_a_refusal(file, content):
    with suppress(ManyheadsError):
        assert not {"\0", "\r", "\ufeff"} & set("".join(read_lines(file("a.txt", content))))


def test_windows_1252_may_show_itself_late(file):
    assert list(read_lines(file("a.txt", FILLER + "café".encode("cp1252"))))[-1] == "café"


@pytest.mark.parametrize(("first", "last"), [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_mixed_encodings_are_refused_at_their_line(file, first, last):
    with pytest.raises(ManyheadsError, match=r"line 10002 .*save it as UTF-8"):
        list(read_lines(file("a.txt", "café\n".encode(first) + FILLER + "café\n".encode(last))))
    with pytest.raises(ManyheadsError, match="save it as UTF-8"):
        list(read_lines(file("a.txt", "café\n".encode(first) + "café\n".encode(last))))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Это очень хороший фильм", "cp1251"),
        ("Tento film je příliš dlouhý, ale hrají skvěle", "cp1250"),
        ("To był dobry film, są też słabe strony", "cp1250"),
        ("Çok güzel, başar\u0131s\u0131 değerli", "cp1254"),
        ("これはとても良い映画でした。", "shift_jis"),
        ("这是一部非常好的电影。", "gbk"),
        ("Größe für die Männer", "mac_roman"),
        ("Größe für die Männer", "cp850"),
    ],
)
def test_other_code_pages_are_not_taken_for_windows_1252(file, text, encoding):
    with pytest.raises(ManyheadsError, match=r"line 2 .*save it as UTF-8"):
        list(read_lines(file("a.txt", f"title\n{text}\n".encode(encoding))))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (random.Random(0).randbytes(5000), "binary"),
        (FILLER + b"a\0", "binary data at line 10001"),
        (b"%PDF-1.7\n", "a PDF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (gzip.compress(FILLER)[:-20], "unfinished gzip"),
        ("東京\n東京".encode()[:-1], "UTF-8"),
    ],
    ids=range(6),
)
def test_what_is_not_text_is_refused(file, content, cause):
    with pytest.raises(ManyheadsError, match=cause):
        list(read_lines(file("a.txt", content)))


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(ManyheadsError, match="nothing does not exist"):
        read_text(tmp_path / "nothing", limit=1)
    with pytest.raises(ManyheadsError, match="is a folder"):
        read_text(tmp_path, limit=1)


def test_the_limit_on_a_small_file_counts_unzipped_bytes(file):
    path = file("a.gz", gzip.compress("é".encode() * 500))
    assert read_text(path, limit=1000) == "é" * 500
    with pytest.raises(ManyheadsError, match="limit of 999 bytes"):
        read_text(path, limit=999)


def test_a_line_may_reach_the_limit_but_not_pass_it(pipe):
    pipe(b"one\n" + b"a" * RECORD_LIMIT + b"\n")
    assert [len(line) for line in read_lines(Path("-"))] == [4, 64 * 2**20 + 1]
    pipe(b"one\n" + b"a" * RECORD_LIMIT + b"a\n")
    with pytest.raises(ManyheadsError, match="line 2 is longer than 64 MiB"):
        list(read_lines(Path("-")))
