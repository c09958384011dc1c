import numpy as np
import pytest
import torch
from scipy.stats import zscore

from lightning_ood.detectors import KNN, Mahalanobis
from lightning_ood.errors import UserError
from lightning_ood.report import published
from lightning_ood.scoring.detector_set import DetectorSet
from lightning_ood.scoring.presets import PAPER_PRESETS, PRESETS
from lightning_ood.scoring.specs import resolve
from lightning_ood.scoring.views import View

PRE, FT = View("pre", "last_cls"), View("ft", "last_cls")
LABELS = [0, 1] * 20


def features(seed):
    generator = torch.Generator().manual_seed(seed)
    return {view: torch.randn(40, 6, generator=generator) + seed for view in (PRE, FT)}


def test_fusions_of_scores_and_of_features():
    train, validation, test = map(features, range(3))
    nested = {"name": "nested", "fuse": ["gnome", {"class_path": "KNN", "view": "ft.last_cls"}], "weights": [1, 0]}
    detector_set = DetectorSet(resolve(["gnome", "gnome+knn", "md_concatenate", "md_average", nested]))
    detector_set.fit(train, LABELS, validation)
    found = detector_set.score(test)

    def fused(cls, split):
        detectors = {view: cls().fit(train[view], LABELS) for view in (PRE, FT)}
        scores = {
            view: [each.score(rows[view]).numpy() for rows in (validation, split)] for view, each in detectors.items()
        }
        return np.mean([(new - held.mean()) / held.std() for held, new in scores.values()], axis=0)

    np.testing.assert_allclose(found["gnome"], fused(Mahalanobis, test))
    np.testing.assert_allclose(found["gnome+knn"], fused(KNN, test))
    np.testing.assert_allclose(
        detector_set.score(validation)["nested"], zscore(fused(Mahalanobis, validation)), atol=1e-9
    )
    for name, join in [("md_concatenate", torch.hstack), ("md_average", lambda pair: (pair[0] + pair[1]) / 2)]:
        expected = Mahalanobis().fit(join([train[PRE], train[FT]]), LABELS).score(join([test[PRE], test[FT]]))
        torch.testing.assert_close(found[name], expected)


def test_only_what_is_read_gets_encoded():
    detector_set = DetectorSet(resolve(["msp", "md_pre"]))
    assert [detector_set.views(split) for split in ("train", "validation", "calibration")] == [{PRE}, set(), set()]
    assert detector_set.views("imdb") == {PRE, View("ft", "logits")}


def test_gnome_is_the_fusion_that_a_user_could_write():
    parts = [
        {"class_path": "lightning_ood.detectors.Mahalanobis", "view": f"{source}.last_cls"} for source in ("pre", "ft")
    ]
    specs = resolve(["gnome", {"name": "mine", "fuse": parts, "aggregate": "mean"}])
    assert specs["mine"] == specs["gnome"]
    assert resolve(list(specs), known=specs) == specs


KNN_SPEC = {"name": "mine", "class_path": "KNN", "view": "ft.last_cls"}


def test_own_settings_win_over_a_preset_and_change_no_other_preset():
    shipped, own = resolve(PRESETS), resolve([KNN_SPEC])["mine"]
    for name in PRESETS.keys() - PAPER_PRESETS.keys():
        fusions = [other for other in PRESETS if other != name and "fuse" in PRESETS[other]]
        found = resolve([KNN_SPEC | {"name": name}, *fusions])
        assert found == {name: own} | {other: shipped[other] for other in fusions}
        assert resolve([name], known={name: own}) == {name: own}  # As a stored run is extended.


def test_a_preset_with_published_figures_cannot_be_redefined():
    run = {"benchmark": "sst2", "backbone": "roberta-base", "variant": "ce"}
    compared = [name for name in PRESETS if published.cells(run, name)]
    assert {"msp", "gnome", "ppl"} <= set(compared) <= set(PAPER_PRESETS)
    for name in PAPER_PRESETS:
        with pytest.raises(UserError, match="already stands for other settings"):
            resolve([KNN_SPEC | {"name": name, "init_args": {"k": 3}}])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (["gnom"], "Did you mean 'gnome'"),
        ([{"fuse": ["msp"]}], "needs a `name`"),
        ([KNN_SPEC | {"name": "md_ft"}], "already stands for other settings"),
        ([KNN_SPEC, KNN_SPEC | {"init_args": {"k": 3}}], "init_args.k was 10 and is now 3"),
        ([KNN_SPEC | {"name": "text"}], "in use"),
        ([KNN_SPEC | {"name": "auto"}], "in use"),
        ([KNN_SPEC | {"name": "a/b"}], "cannot name"),
        ([KNN_SPEC | {"view": "ft.cls"}], "Unknown view"),
        ([KNN_SPEC | {"view": "mc.passes2"}], "MCDropout"),
        ([KNN_SPEC | {"view": ["ft.logits", "ft.last_cls"], "combine": "average"}], "differ in width"),
        ([KNN_SPEC | {"k": 3}], "Unknown key 'k'"),
        ([KNN_SPEC | {"init_args": {"n": 3}}], "It takes: k, distance"),
        ([KNN_SPEC | {"class_path": "Mahalanobis", "init_args": {"shrinkage": "much"}}], "wrong type"),
        ([KNN_SPEC | {"class_path": "absent.Detector"}], "Cannot import"),
        ([KNN_SPEC | {"class_path": "pathlib.Path"}], "subclass"),
        ([{"name": "mine", "fuse": ["msp", "energy"], "weights": [1]}], "needs 2 weights"),
        ([{"name": "mine", "fuse": ["msp", "nope"]}], "Unknown detector 'nope'"),
        ([{"name": "mine", "class_path": "KNN"}], "`class_path` and `view`"),
    ],
)
def test_a_faulty_detector_is_named(entries, message):
    with pytest.raises(UserError, match=message):
        resolve(entries)
