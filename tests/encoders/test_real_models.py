"""Real pre-trained encoders."""

from statistics import fmean

import pytest

from lightning_ood import Guard
from lightning_ood.cli import main
from tests import tiny

pytestmark = pytest.mark.slow


def test_the_quickstart_learns_and_detects_new_intents(tmp_path):
    """The shipped recipe, less its tracking, which changes no result."""
    assert (
        main(["fit", "--config=quickstart", f"--run_dir={tmp_path}", "--ood.track_size=0", "--trainer.logger=false"])
        == 0
    )
    results = tiny.results(tmp_path)
    assert results["test"]["accuracy"] > 0.8
    assert results["ood"]["new_intents"]["gnome"]["auroc"] > 0.7


def test_a_frozen_guard_labels_its_intents_and_rejects_new_ones():
    guard = Guard.fit(tiny.TEXTS, tiny.LABELS, freeze_encoder=True)
    test = tiny.CORPUS.test
    familiar, new = guard.predict(test.texts), guard.predict(tiny.CORPUS.ood["new_intents"].texts)
    right = [each.prediction == tiny.CORPUS.classes[label] for each, label in zip(familiar, test.labels, strict=True)]
    assert fmean(right) > 0.8
    assert fmean(each.accepted for each in familiar) > 0.85 > 0.6 > fmean(each.accepted for each in new)
    emoji, invisible = guard.predict(["😀🎉🙈", "\u200b\ufeff"])
    assert (emoji.accepted, invisible.reason) == (False, "empty")


@pytest.mark.parametrize("detector", ["auto", "two_views"])
def test_the_multilingual_backbone_reads_several_scripts(tmp_path, detector):
    """Trained on English alone. The translations are model-written."""
    parcel = [
        "Где моя посылка?",
        "我的包裹到哪里了？",
        "أين طردي؟ أريد تتبع الشحنة",
        "मेरा पार्सल कहाँ है?",
        "Πού είναι το δέμα μου;",
    ]
    password = [
        "Я забыл пароль и не могу войти",
        "パスワードを忘れてログインできません",
        "비밀번호를 잊어서 로그인할 수 없어요",
    ]
    planets = ["Сколько планет в Солнечной системе?", "太阳系有多少颗行星？", "كم عدد الكواكب في النظام الشمسي؟"]
    names = {"track_order": "посылка 📦", "account_access": "账户"}
    labels = [names.get(label, label) for label in tiny.LABELS]
    guard = Guard.fit(
        tiny.TEXTS, labels, backbone=tiny.MULTILINGUAL, freeze_encoder=True, detector=detector, reject_style=True
    )
    guard.save(tmp_path)
    verdicts = Guard.load(tmp_path).predict(parcel + password + planets)
    assert verdicts == guard.predict(parcel + password + planets)
    assert [each.prediction for each in verdicts[:-3]] == ["посылка 📦"] * len(parcel) + ["账户"] * len(password)
    assert fmean(each.ood_score for each in verdicts[:-3]) < min(each.ood_score for each in verdicts[-3:])
    assert not any(each.accepted for each in verdicts[-3:])
    # A language that the training texts lack is unfamiliar, even where the label is right. `auto` passes a few.
    accepted = [each.accepted for each in verdicts[:-3]]
    assert fmean(accepted) < 0.5 if detector == "auto" else not any(accepted)
    assert guard.predict(["Where is my parcel?"])[0].accepted
