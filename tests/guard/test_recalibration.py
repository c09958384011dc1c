"""Out-of-scope texts must not become calibration texts."""

import pandas as pd
import pytest

from lightning_ood import Guard
from lightning_ood.cli import main
from lightning_ood.encoders.ngrams import CharacterNgrams
from lightning_ood.errors import UserError
from tests.tiny import LABELS, TEST, TEXTS, TRUTH

OUTSIDE = [f"zebra quiz {word} xylophone" for word in dict.fromkeys(" ".join(TEXTS).lower().split())][:60]


@pytest.fixture
def saved(quick_guard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick_guard.save("guard")


@pytest.mark.parametrize("label", ["fallback", "oos", "weather"])
def test_rows_that_are_labelled_as_out_of_scope_are_left_out(quick_guard, saved, label):
    expected = quick_guard.recalibrate(TEST)
    texts, labels = (
        TEST + OUTSIDE + OUTSIDE[:5],
        [None] * 50 + [each.upper() for each in TRUTH[50:]] + [label] * 60 + [None] * 5,
    )
    pd.DataFrame({"text": texts, "label": labels}).to_csv("traffic.csv")
    assert main(["recalibrate", "guard", "traffic.csv", "--output=new"]) == 0
    for guard in (Guard.load("new"), quick_guard.recalibrate(texts, labels)):
        assert (guard.fingerprint, guard.guarantee) == (expected.fingerprint, "exact")


@pytest.mark.parametrize("command", [["recalibrate", "guard"], ["export", "guard", "--calibration"]])
def test_unlabelled_traffic_with_out_of_scope_texts_is_refused(saved, refused, command):
    pd.DataFrame({"text": TEST + OUTSIDE}).to_csv("traffic.csv")
    assert "of the 260 unlabelled calibration texts" in refused([*command, "traffic.csv", "--output=new"])
    pd.DataFrame({"text": TEST, "intent": ["fallback", *TRUTH[1:]]}).to_csv("marked.csv")
    assert "the column 'intent' marks rows as 'fallback'" in refused([*command, "marked.csv", "--output=new"])
    pd.DataFrame({"text": OUTSIDE, "intent": "weather"}).to_csv("other.csv")
    assert "No other row is in scope" in refused([*command, "other.csv", "--label_column=intent", "--output=new"])


def test_unlabelled_texts_that_are_somewhat_less_familiar_give_no_exact_guarantee(quick_guard, caplog):
    doubtful = [text for text, each in zip(TEST, quick_guard.predict(TEST), strict=True) if 0.06 < each.p_value < 0.6]
    fitted = Guard.fit(TEXTS, LABELS, backbone=CharacterNgrams(), calibration=doubtful)
    assert fitted.guarantee == quick_guard.recalibrate(doubtful).guarantee == "unverified"
    assert caplog.text.count("may be partly out of scope") == 2
    assert quick_guard.recalibrate(doubtful, all_in_scope=True).guarantee == "exact"


@pytest.mark.parametrize("reject_style", [False, True])
def test_fitting_refuses_such_calibration_texts_too(reject_style):
    with pytest.raises(UserError, match="of the 260 unlabelled calibration texts"):
        Guard.fit(TEXTS, LABELS, backbone=CharacterNgrams(), calibration=TEST + OUTSIDE, reject_style=reject_style)


def test_texts_that_the_user_vouches_for_calibrate_however_unfamiliar(quick_guard):
    by_word, by_label = (
        quick_guard.recalibrate(OUTSIDE, all_in_scope=True),
        quick_guard.recalibrate(OUTSIDE, TRUTH[:60]),
    )
    assert by_word.calibration_size == 60 and by_word.fingerprint == by_label.fingerprint


def test_a_guard_that_only_detects_knows_reserved_labels_but_trusts_no_other():
    guard = Guard.fit(TEXTS, backbone=CharacterNgrams())
    assert guard.recalibrate(TEST + OUTSIDE, TRUTH + ["oos"] * 60).calibration_size == len(TEST)
    with pytest.raises(UserError, match="unlabelled calibration texts"):
        guard.recalibrate(TEST + OUTSIDE, TRUTH + ["weather"] * 60)
