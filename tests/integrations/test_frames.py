import datasets
import pandas as pd
import pyarrow as pa
import pytest

from lightning_ood import Guard
from lightning_ood.encoders import CharacterNgrams
from lightning_ood.errors import UserError
from tests.tiny import FRAMES, LABELS, TEXTS


@pytest.mark.parametrize("library", FRAMES)
def test_a_column_is_a_list_and_a_frame_is_refused(library, quick_guard):
    texts = [*TEXTS[:3], None]
    frame = FRAMES[library]({"text": texts})
    assert quick_guard.predict(frame["text"]) == quick_guard.predict(texts)
    for method in (quick_guard.predict, quick_guard.embed, quick_guard.drift, quick_guard.discover, Guard.fit):
        with pytest.raises(UserError, match="one column, not a whole"):
            method(frame)
    frame = FRAMES[library]({"text": TEXTS[:60], "label": LABELS[:60]})
    guards = [
        Guard.fit(each["text"], each["label"], backbone=CharacterNgrams())
        for each in (frame, {"text": TEXTS[:60], "label": LABELS[:60]})
    ]
    assert guards[0].fingerprint == guards[1].fingerprint


def test_lazy_frames_are_refused_too(quick_guard):
    columns = {"text": TEXTS[:3]}
    lazy = [pa.table(columns).to_reader(), datasets.Dataset.from_dict(columns).to_iterable_dataset()]
    for frame in [*lazy, pytest.importorskip("polars").LazyFrame(columns)]:
        with pytest.raises(UserError, match="one column"):
            quick_guard.predict(frame)


def test_a_missing_time_is_a_missing_label(quick_guard):
    with pytest.raises(UserError, match=r"labels\[1\]: the row has no label"):
        Guard.fit(TEXTS[:3], pd.Series(pd.to_datetime(["2020-01-01", None, "2021-01-01"])))
    assert quick_guard.predict([pd.NaT])[0].reason == "empty"
