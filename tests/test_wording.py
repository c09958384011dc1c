"""Finding the request in a message, and its character n-grams."""

import json
import random
import zlib

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics.pairwise import cosine_similarity

from lightning_ood import Guard, wording
from lightning_ood.errors import UserError
from lightning_ood.export.onnx_guard import FORMAT, OnnxGuard
from lightning_ood.wording import ngram_features, read
from tests.tiny import CORPUS, TEXTS

REQUEST = "my parcel is late"
WRAPPINGS = [
    "{}...",
    "{}!!!",
    "  {} ?",
    "Hi, {} Thanks!",
    "hey there {}, thank you so much",
    "Hello Anna Lee, {}. Many thanks in advance.",
    "Good morning!\r\n\r\n{}.\r\n\r\nCheers",
    "Dear Sir or Madam,\n\n{}.\n\nKind regards,\nA Customer\nOffice Manager, Example Ltd\nTel: 555 0100",
    "{}\n--\nTrack your order online",
    "{}\nThanks,\nKim\nHead of Payments, Example Ltd",
    "{}\n\nSent from my phone",
    "Guten Tag, {}. Vielen Dank",
    "你好，{}。谢谢",
]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_the_wrapping_comes_off(wrapping):
    assert read(wrapping.format(REQUEST), 500).all == [REQUEST]


@pytest.mark.parametrize(
    "text",
    ["Hello", "thank you", "high fever", "hi-fi repair", "which is best", "how do you say thank you", "...", "😀"],
)
def test_what_only_looks_like_wrapping_stays(text):
    assert read(text, 500).all == [text]


@pytest.mark.parametrize(
    ("text", "request_"),
    [
        ("hey play some music, now", "play some music, now"),
        ("Hi cancel, please", "cancel, please"),
        ("Dear support my card was stolen, please help", "my card was stolen, please help"),
        ("Lieber per Rechnung zahlen, geht das?", "Lieber per Rechnung zahlen, geht das"),
        ("Order 4711\nThanks, please cancel it", "Order 4711 Thanks, please cancel it"),
        ("Hi Bob,\nIt came.\nThanks for your help.\nPlease refund it.", "It came. Please refund it"),
    ],
)
def test_courtesy_does_not_take_the_request_along(text, request_):
    assert read(text, 500).whole == [request_]


def test_each_sentence_is_offered_unless_it_is_too_short_and_so_is_a_postscript():
    found = read("One thing. My parcel is late.\nRegards\nKim\nPS: also cancel my order", 500)
    assert found.all == [
        "One thing. My parcel is late. also cancel my order",
        "My parcel is late",
        "also cancel my order",
    ]
    assert read("my parcel is late\nReturns and Refunds Department", 500).sentences == [REQUEST]
    assert read("One thing. My parcel is late.", 500, by_sentence=False).sentences == []


@pytest.mark.parametrize("seed", range(5))
def test_parts_are_bounded_and_lose_no_word(seed):
    draw = random.Random(seed)
    words = draw.choices(["order", "Größe", "注文です", "x" * 15], k=draw.randrange(1, 700))
    found = read("".join(word + draw.choice([" "] * 9 + [". ", "\n"]) for word in words), 200)
    assert " ".join(found.whole).replace(".", "").split() == words
    assert max(len(part.encode()) for part in found.all) <= 200
    assert not found.truncated


@pytest.mark.parametrize("text", ["a" * 10**6, "one more line. " * 10**4, " \n" * 10**5 + "a"], ids=len)
def test_a_huge_text_gives_few_readings_and_says_that_it_was_cut(text):
    found = read(text, 200)
    assert found.truncated
    assert 0 < len(found.all) <= 3 * wording.MAX_PARTS


def test_ngrams_give_about_the_cosines_of_scikit_learns():
    texts = [" ".join("".join(each if each.isalnum() else " " for each in text).split()) for text in TEXTS[:200]]
    exact = cosine_similarity(CountVectorizer(analyzer="char_wb", ngram_range=(2, 4), binary=True).fit_transform(texts))
    assert np.abs(cosine_similarity(ngram_features(TEXTS[:200])) - exact).mean() < 0.03


def test_ngrams_do_not_depend_on_the_batch_and_never_change():
    texts = ["Café, 42!", "", "a", "注文 😀", "!"]
    np.testing.assert_array_equal(ngram_features(texts), np.vstack([ngram_features([text]) for text in texts]))
    np.testing.assert_array_equal(*ngram_features(["CAFE\u0301 42", "Café, 42!"]))
    assert ngram_features(["ab"]).nonzero()[1].tolist() == [
        214,
        300,
        582,
        801,
        897,
        1010,
    ]  # Saved guards depend on these columns.


def test_refusals_resemble_each_other_more_than_what_they_refuse():
    refusals = ["Please don’t book the flight", "I no longer need an alarm", "never pay that bill"]
    requests = ["Please book the flight", "don't forget to book the flight", "I don't remember my pin"]
    cosines = cosine_similarity(ngram_features(refusals + requests))
    assert cosines[:3, :3].min() > 0.8 > 0.4 > cosines[:3, 3:].max()


def test_what_is_read_changes_only_with_the_version():
    """Saved guards depend on it. Each checksum is from the release that brought its version."""
    messages = [*TEXTS, *CORPUS.ood["other_style"].texts, *(each.format(REQUEST) for each in WRAPPINGS)]
    readings = [reading for text in messages for reading in read(text, 100).all]
    ngrams = ngram_features(readings).round().astype("<i2")
    checksum = zlib.crc32("\n".join(readings).encode() + ngrams.tobytes())
    assert checksum == {1: 843807144}[wording.VERSION]


@pytest.mark.parametrize(
    ("version", "message"), [(wording.VERSION, "guard.onnx is missing"), (wording.VERSION + 1, "a later release")]
)
def test_the_exported_runner_goes_on_to_the_graph_unless_the_version_is_later(tmp_path, version, message):
    (tmp_path / "export.json").write_text(json.dumps({"format": FORMAT, "wording": version}))
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        OnnxGuard(tmp_path)


def test_a_guard_that_was_saved_with_a_later_version_is_refused(quick_guard, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wording, "VERSION", wording.VERSION + 1)
        quick_guard.save(tmp_path)
    with pytest.raises(UserError, match="only a later release knows"):
        Guard.load(tmp_path)
