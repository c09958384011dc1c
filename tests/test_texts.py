import hashlib
import random
import unicodedata

import pytest

from lightning_ood.texts import copy_key


@pytest.mark.parametrize("marks", ["\u0301\u0316", "\u0301\uff9e", "\u0f73\u0f72"])
def test_no_long_run_of_combining_marks_is_normalised_at_once(monkeypatch, marks):
    sizes, normalize = [], unicodedata.normalize
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: sizes.append(len(text)) or normalize(form, text))
    assert copy_key(f"a{marks * 2000}") != copy_key(f"b{marks * 2000}")
    assert max(sizes) <= 100


def test_the_key_of_an_ordinary_text_is_the_hash_of_its_normal_form():
    draw, pieces = (
        random.Random(0),
        ["e\u0301", "É", "ﬁ", " ", "\n", "ｶﾞ", "한", "\u1112\u1161", "👍" * 70, "-" * 99, "a"],
    )
    for _ in range(200):
        text = " ".join(draw.choices(pieces, k=20)) + "".join(draw.choices(pieces[:8], k=200))
        plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).encode()
        assert copy_key(text) == int.from_bytes(hashlib.blake2b(plain, digest_size=8).digest(), signed=True)
