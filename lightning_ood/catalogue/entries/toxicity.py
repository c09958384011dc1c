"""Abusive language: Twitter (Founta et al.) and Jigsaw."""

from collections.abc import Iterator

from lightning_ood.catalogue.dataset import DataSet, Layout, Part, percent, renamed, without
from lightning_ood.catalogue.entries.common import CONVERTED, DEV_NAMES, REBUILT, authors, converted, put, unzip
from lightning_ood.catalogue.readers import Csv, DataFile, Tabs, damaged
from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.sampling import shuffled


def _prepared(folder: str) -> list[Layout]:
    """Describe the paper's files and RIPPLe's, which have the same form and sizes. Neither has a checksum."""
    # The header is skipped unread: in one file it has spaces in place of the tab.
    read = Tabs(fields=2, text=(0,), label=1, header=True, strip=True)
    parts = {split: Part(f"{name}.tsv", read) for split, name in DEV_NAMES.items()}
    url = "https://github.com/neulab/RIPPLe/releases/download/data/toxic_data.zip"
    return [authors(folder, parts), Layout("RIPPLe's archive", parts, unzip(url), f"toxic_data/{folder}")]


def _founta(name: str, manual: str | None = None) -> Layout:
    read = Tabs(fields=3, text=(0,), label=1, strip=True)
    labels = {"normal": "normal", "abusive": "abusive", "hateful": "abusive"}
    shares = {"train": (0, 81), "validation": (81, 90), "test": (90, 100)}
    parts = {
        split: Part(name, read, without("spam"), renamed(labels), shuffled, percent(*share))
        for split, share in shares.items()
    }
    return Layout("the publisher's file", parts, manual, departure=REBUILT)


TWITTER = DataSet(
    name="twitter",
    classes=["normal", "abusive"],
    sizes={"train": 69632, "validation": 7737, "test": 8597},
    layouts=[
        *_prepared("twitter"),
        _founta("hatespeech_text_label_vote.csv", put("the labelled tweets from https://zenodo.org/record/3706866")),
        _founta("hatespeech_text_label_vote_RESTRICTED_100K.csv"),
        converted("train.jsonl", "validation.jsonl", "test.jsonl", departure=CONVERTED),
    ],
)


def _one_line(rows: list[Example]) -> list[Example]:
    """Replace line breaks by spaces. The paper's files have one text per line, so its models never saw any."""
    return [row._replace(text=row.text.replace("\n", " ").strip()) for row in rows]


def _kaggle_test(texts: DataFile, labels: DataFile) -> Iterator[Example]:
    """Join the test comments to their labels, which are in a file of their own."""
    by_id = {row.text: row for row in Csv(text=("id",), label="toxic")(labels)}
    for comment in Csv(text=("comment_text",), label="id")(texts):
        if comment.class_name not in by_id:
            raise damaged(comment.where, f"the id {comment.label!r} is not in {labels}")
        yield by_id[comment.class_name]._replace(text=comment.text)


_KAGGLE_TRAIN = Csv(text=("comment_text",), label="toxic")

JIGSAW = DataSet(
    name="jigsaw",
    classes=["non-toxic", "toxic"],
    sizes={"train": 143614, "validation": 15957, "test": 63978},
    layouts=[
        *_prepared("jigsaw"),
        Layout(
            "Kaggle's files",
            {
                "train": Part("train.csv", _KAGGLE_TRAIN, shuffled, percent(10, 100), _one_line),
                "validation": Part("train.csv", _KAGGLE_TRAIN, shuffled, percent(0, 10), _one_line),
                # -1 marks the comments that the competition did not score.
                "test": Part(["test.csv", "test_labels.csv"], _kaggle_test, without("-1"), _one_line),
            },
            manual=put("the data of https://www.kaggle.com/c/jigsaw-toxic-comment-classification-challenge"),
            departure=REBUILT,
        ),
        converted("train.jsonl", "validation.jsonl", "test.jsonl", departure=CONVERTED),
    ],
)
