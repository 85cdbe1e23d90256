"""Telling a file's encoding from its bytes, as they stream past."""

import codecs
import re

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# UTF-8 for a Western letter, a typographic mark or an emoji, which Windows-1252 text all but never holds.
_SURELY_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\x9f][\x80-\xbf]|\xf0\x9f[\x80-\xbf]{2}")
_ALPHABETS = ("àâæçéèêëîïôœùûüÿ", "äöüßé", "áàâãçéêíóôõúüñºª", "àçèéìíïòóùú", "åäöéšž", "åæøé", "áæðéíóöúýþø")
# What other code pages look like when they are read as Windows-1252.
_ODD_SPELLING = re.compile(
    r"""^\W*[À-ÿ]{3,}\W*$ | [^\0-\x7f]{4}(?![a-z])  # other scripts
      | [a-z][À-ÖØ-ÞŠŽŸ]                          # Mac Roman: a capital after a small letter
      | [a-z]þ | ì[a-z] | [a-ln-z][³¹¿\u201a]     # Turkish, Czech, Polish, DOS
      | [^\W\d][\u201a\u201eƒ†‡\u02c6‰¡-¬¯-³¶¹¼-¿]+[^\W\d]  # a sign inside a word
    """,
    re.VERBOSE,
)


class UndecodableError(Exception):
    """Bytes that are not text in any supported encoding. `lines` counts the line breaks before them."""

    def __init__(self, reason: str, lines: int) -> None:
        super().__init__(reason)
        self.lines = lines


class Decoder:
    """Decodes UTF-8, UTF-16, UTF-32 and Windows-1252 piece by piece.

    Unmarked bytes are UTF-8 until they prove not to be. They may turn out to be Windows-1252 however late,
    provided that everything before was ASCII, which reads the same in both.
    """

    def __init__(self, start: bytes) -> None:
        marked = _marked_encoding(start)
        self._encoding = marked or "utf-8"
        self._settled = marked is not None
        self._decoder = codecs.getincrementaldecoder(self._encoding)()
        self._accented_words = self._odd_words = 0

    def decode(self, piece: bytes) -> str:
        """The next piece's text. An empty piece ends the file."""
        if self._encoding == "cp1252":
            return self._decode_western(piece)
        try:
            text = self._decoder.decode(piece, final=not piece)
        except UnicodeDecodeError as error:
            if self._settled:
                before = error.object[: error.start].decode(error.encoding, errors="replace")
                reason = f"is not valid {self._encoding.upper()}, unlike the text before it"
                raise UndecodableError(reason, before.count("\n")) from None
            self._encoding = "cp1252"
            return self._decode_western(error.object)
        self._settled = self._settled or not text.isascii()
        return text

    def _decode_western(self, piece: bytes) -> str:
        """Nearly any bytes decode as Windows-1252, so the words must also look Western.

        charset-normalizer cannot decide this: it takes a few lines of good French for Mac Latin-2.
        """
        text = piece.decode("cp1252", errors="replace")
        if text.isascii():
            return text
        accented = [word for word in text.split() if not word.isascii()]
        odd = [word for word in accented if _is_odd(word)]
        self._accented_words += len(accented)
        self._odd_words += len(odd)
        if _SURELY_UTF8.search(piece):
            escaped = piece.decode(errors="surrogateescape")
            broken = re.search("[\udc80-\udcff]", escaped) or re.search("[^\0-\x7f]", escaped)
            lines = escaped.count("\n", 0, broken.start() if broken else 0)
            raise UndecodableError("is not in the same encoding as the rest, or not in a known one", lines)
        if "\ufffd" in text or 5 * self._odd_words >= self._accented_words:
            reason = f"is not UTF-8, UTF-16 or Windows-1252{_guess(piece)}"
            raise UndecodableError(reason, text.count("\n", 0, text.index((odd or accented)[0])))
        return text


def _marked_encoding(start: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte that each space, digit and Latin letter has on one side.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(8 * min(even, odd), len(start) // 32):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _is_odd(word: str) -> bool:
    letters = {letter for letter in word.lower() if letter.isalpha() and not letter.isascii()} - {"µ"}
    western = any(letters <= set(alphabet) for alphabet in _ALPHABETS)
    return not western or "\ufffd" in word or _ODD_SPELLING.search(word[:100]) is not None


def _guess(piece: bytes) -> str:
    from charset_normalizer import from_bytes

    best = from_bytes(piece, cp_exclusion=["cp1252", "latin_1"]).best()
    return f" (it may be {best.encoding})" if best else ""
