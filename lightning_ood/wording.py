"""Finding the request in a message, and describing its spelling.

An export carries a copy of this file, so it imports nothing but NumPy. Saved guards depend on exactly what it returns:
a change needs a new `VERSION`, with the earlier behaviour kept for the guards that name the earlier one.
"""

from __future__ import annotations

import re
import unicodedata
import zlib
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

VERSION = 1
NGRAM_WIDTH = 1024
MAX_CHARACTERS = 100_000  # Of one text. The rest is not read.
MAX_PARTS = 64  # A text with more sentences is read in longer parts.

_GREETING = (
    r"hi+|hello+|hey+|hiya|howdy|greetings|to whom it may concern|good (?:morning|afternoon|evening|day)|excuse me"
    r"|hallo|guten (?:morgen|tag|abend)|bonjour|bonsoir|salut|hola|buenos días|buenas tardes|ciao|buongiorno|olá"
)
_TITLE = r"dear|sehr geehrte[rs]?|liebe[rs]?|cher|chère|estimad[oa]s?"
_ADDRESSEE = r"there|all|everyone|guys|team|folks|support|customer (?:service|care)|sirs?|madam"
_THANKS = (
    r"(?:many )?(?:thanks|thank you|thx)(?: (?:so|very) much| a lot| again)?(?: in advance| for (?:your|the) \w+)?"
    r"|vielen dank|danke|merci(?: beaucoup)?|(?:muchas )?gracias|grazie|obrigad[oa]"
)
_FAREWELL = (
    r"(?:(?:with )?(?:kind|best|warm|warmest) )?regards|best(?: wishes)?|all the best|cheers"
    r"|(?:yours )?(?:sincerely|faithfully|truly)|(?:mit )?(?:freundlichen|viele|beste) gr(?:ü|ue)(?:ß|ss)en?"
    r"|cordialement|(?:un )?saludos?|atentamente"
)
_MARKS = " \t.,;:!?¡¿…~*_-–—。！？，、；："
_NAME = r"(?-i:[A-ZÀ-Þ][\w.]*)"
# A greeting includes whom it addresses: a name before a comma ("Hi Anna Lee,"), or a word like "all".
_OPENING = re.compile(
    rf"(?:{_GREETING}|{_TITLE})(?: (?:{_NAME}|{_ADDRESSEE}|or|und)){{1,4}} ?(?:[,:!]|$)"
    rf"|(?:{_GREETING}|dear) (?:{_ADDRESSEE})\b|(?:{_GREETING})(?![\w-])|[你您]好",
    re.IGNORECASE,
)
_CLOSING = re.compile(rf"(?:(?<!\w)(?<!say )(?:{_THANKS})|(?:^|(?<=, ))(?:{_FAREWELL})|谢谢[你您]?)$", re.IGNORECASE)
_SIGN_OFF = re.compile(rf"(?:({_THANKS})|{_FAREWELL})(?:,(?: {_NAME}){{0,3}}|[.!]*)|--|sent from my .*", re.IGNORECASE)
_POSTSCRIPT = re.compile(r"p\.? ?s\b[.:]* ", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[.!?…])\s+|(?<=[。！？])")
_SIGNATURE_LINES = 8
_CLOSING_CHARACTERS = 60  # How far from its end a sentence is searched for thanks.
_REFUSAL = re.compile(
    r"^(?:please,? )?(?:do not|don['’]?t|never)\b(?! (?:let me )?forget| know| understand)"
    r"|\b(?:do not|don['’]?t|no longer) (?:want|need|wish)\b|\bno need\b",
    re.IGNORECASE,
)
_REFUSAL_MARK = 3  # How many times as long as the row's n-grams.
_NOT_SPELLING = re.compile(r"[\s!-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f]+")


class Readings(NamedTuple):
    """The ways in which a guard reads one text.

    Attributes:
        whole: The request without its wrapping. A long one comes in several parts.
        sentences: Its sentences, if it has several. Any one of them may be the real request.
        truncated: Whether the end of the text was left unread.
    """

    whole: list[str]
    sentences: list[str]
    truncated: bool

    @property
    def all(self) -> list[str]:
        return list(dict.fromkeys([*self.whole, *self.sentences]))


def read(text: str, part_bytes: int, boilerplate: Container[int] = (), by_sentence: bool = True) -> Readings:
    """Take greetings, thanks, a signature and closing punctuation off `text`, and cut it into what an encoder can read.

    Args:
        part_bytes: The longest part, in bytes of UTF-8.
        boilerplate: The `sentence_key` of each sentence that is to be left out.
        by_sentence: Whether to also offer each sentence by itself.

    >>> read("Hi team, my card broke!!! Can I get another? Thanks\\n\\nBest,\\nKim\\nAccounts", 500).all
    ['my card broke!!! Can I get another', 'my card broke', 'Can I get another']
    >>> read("Hello!", 500).whole
    ['Hello']
    """
    body = split_sentences(text[:MAX_CHARACTERS])
    kept = [sentence for sentence in body if sentence_key(sentence) not in boilerplate] if boilerplate else body
    # A text that is nothing but a greeting, or but boilerplate, is read as it is.
    kept = kept or body or [text[:MAX_CHARACTERS]]
    whole = [_bare(part) for part in _joined(kept, part_bytes)] or [" "]
    sentences = []
    if by_sentence and len(kept) > 1:
        size = sum(map(_size, kept)) // MAX_PARTS
        pieces = [part for piece in _joined(kept, size, cut=False) for part in _joined([piece], part_bytes)]
        sentences = [_bare(piece) for piece in pieces if _could_be_a_request(piece)]
    truncated = len(text) > MAX_CHARACTERS or len(whole) > MAX_PARTS
    return Readings(whole[:MAX_PARTS], sentences[: 2 * MAX_PARTS], truncated)


def split_sentences(text: str) -> list[str]:
    """Return the sentences of a message and of its postscript, without greetings, thanks and signature."""
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    for end in range(max(1, len(lines) - _SIGNATURE_LINES), len(lines)):
        below = lines[end + 1 :]
        # Thanks can stand in the middle of a message, so they end it only if no sentence follows.
        if (found := _SIGN_OFF.fullmatch(lines[end])) and not (found[1] and any(map(_is_a_sentence, below))):
            lines[end:] = [line[start.end() :] for line in below if (start := _POSTSCRIPT.match(line))]
            break
    return [kept for line in lines for sentence in _SENTENCE_END.split(line) if (kept := _without_courtesy(sentence))]


def _is_a_sentence(line: str) -> bool:
    return not _is_a_title(line) and len(line.split()) >= (3 if line.endswith((".", "?", "!")) else 5)


def _is_a_title(line: str) -> bool:
    """Return whether every longer word starts with a capital, as in a name or a job title."""
    words = [word for word in line.split() if len(word) > 3 and word[0].isalpha()]
    return len(words) > 1 and all(word[0].isupper() for word in words) and not line.isupper()


def sentence_key(sentence: str) -> int:
    return zlib.crc32(_bare(sentence).casefold().encode())


def _without_courtesy(sentence: str) -> str:
    for _ in range(2):  # As in "Hi, good morning, ...".
        if opening := _OPENING.match(sentence):
            sentence = sentence[opening.end() :].lstrip(_MARKS)
        bare = sentence.rstrip(_MARKS)
        if closing := _CLOSING.search(bare, max(0, len(bare) - _CLOSING_CHARACTERS)):
            sentence = bare[: closing.start()].rstrip(" ,")
    return sentence if sentence.strip(_MARKS) else ""


def _bare(text: str) -> str:
    return text.strip(_MARKS) or text


def _size(text: str) -> int:
    return len(text.encode()) + 1


def _could_be_a_request(sentence: str) -> bool:
    """Three words, or five characters of a script that has no spaces. Shorter ones would match too many things."""
    return not _is_a_title(sentence) and (len(sentence.split()) >= 3 or _size(sentence) > len(sentence) + 10)


def _joined(sentences: Sequence[str], size: int, cut: bool = True) -> list[str]:
    """Join neighbouring sentences into parts of up to `size` bytes. With `cut`, a longer sentence is cut to fit."""
    parts: list[str] = []
    room = 0
    for sentence in sentences:
        units = [sentence]
        if cut and _size(sentence) > size:
            step = max(1, size // 4)  # A character has up to four bytes.
            units = [word[at : at + step] for word in sentence.split() for at in range(0, len(word), step)]
        for unit in units:
            if _size(unit) <= room:
                parts[-1] += f" {unit}"
            else:
                parts.append(unit)
                room = size
            room -= _size(unit)
    return parts


def ngram_features(texts: Sequence[str]) -> np.ndarray:
    """Return a row for each text. The cosine of two rows is about the share of character n-grams that the texts share.

    The n-grams are those of 2 to 4 characters within a word, with a space at either end. Each counts once in a text,
    and adds +1 or −1 to a column that its hash picks. Letter case and punctuation are ignored.

    An English refusal, such as "don't cancel it", is spelt and encoded much like the request that it refuses. So it
    also gets a large value in the first column, which makes it resemble other refusals instead.
    """
    spelt = [f" {_NOT_SPELLING.sub(' ', unicodedata.normalize('NFKC', text).casefold()).strip()} " for text in texts]
    codes = np.frombuffer("".join(spelt).encode("utf-32-le"), "<u4").astype(np.uint64)
    rows = np.repeat(np.arange(len(texts), dtype=np.uint64), [len(text) for text in spelt])
    is_letter = codes != ord(" ")
    hashes, found = _mixed(codes), []
    within_word = np.ones(len(codes), bool)
    for size in (2, 3, 4):
        hashes = _mixed(hashes[:-1] ^ codes[size - 1 :])
        within_word = within_word[:-1] & (is_letter[size - 2 : -1] if size > 2 else True)
        counted = within_word & (is_letter[:-1] | is_letter[1:]) if size == 2 else within_word
        found.append((rows[: len(hashes)] << np.uint64(32) | hashes >> np.uint64(32))[counted])
    ordered = np.sort(np.concatenate(found)).astype(np.int64)  # np.unique is far slower.
    distinct = np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
    cells = (distinct >> 32) * NGRAM_WIDTH + (distinct >> 1) % NGRAM_WIDTH
    sums = np.bincount(cells, weights=(distinct & 1) * 2 - 1, minlength=len(texts) * NGRAM_WIDTH)
    features = sums.reshape(len(texts), NGRAM_WIDTH).astype(np.float32)
    if refusals := [row for row, text in enumerate(texts) if _REFUSAL.search(text)]:
        features[refusals, 0] = _REFUSAL_MARK * np.linalg.norm(features[refusals], axis=1)
    return features


def _mixed(values: np.ndarray) -> np.ndarray:
    """Scramble 64-bit numbers: multiply by an odd constant, and fold the high bits into the low ones, twice."""
    for _ in range(2):
        values = values * np.uint64(0x9E3779B97F4A7C15)
        values = values ^ (values >> np.uint64(29))
    return values
