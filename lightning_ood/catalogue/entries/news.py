"""News topics, with other topics as the OOD set: AGNews and News Category."""

import ast
from collections.abc import Iterator

from lightning_ood.catalogue.dataset import (
    DataSet,
    Layout,
    Part,
    Reader,
    only,
    per_class,
    percent,
    renamed,
    without,
)
from lightning_ood.catalogue.entries.common import CONVERTED, REBUILT, authors, converted, drive, github, put
from lightning_ood.catalogue.readers import Csv, DataFile, JsonLines, Tabs, damaged
from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.sampling import shuffled

_AG_CLASSES = ["World", "Sports", "Business", "Sci/Tech"]
_AG_CSV = Csv(columns=("label", "title", "description"), text=("title", "description"))
_FROM_ONE = renamed({str(number): name for number, name in enumerate(_AG_CLASSES, start=1)})


def _up_to_first_comma(file: DataFile) -> Iterator[Example]:
    """Read kFolden's CSV as the paper does: ignore quoting, and drop texts of five characters or fewer."""
    lines = file.lines()
    next(lines, None)
    for place, line in lines:
        label, *rest = line.split(",")
        if not rest:
            raise damaged(place, "expected a label, a comma and a text")
        if len(rest[0]) > 5:
            yield Example(place, rest[0], label)


def _whole_texts(file: DataFile) -> Iterator[Example]:
    """Read kFolden's CSV as it was written: each text is the `repr` of a string."""
    for row in Csv(text=("data",))(file):
        if not row.text.startswith(("'", '"')):
            yield row
            continue
        try:
            yield row._replace(text=str(ast.literal_eval(row.text)))
        except (SyntaxError, ValueError) as error:
            raise damaged(row.where, "the text starts with a quote but is not one quoted string") from error


def _kfolden_parts(train: str, read: Reader) -> dict[str, Part]:
    names = {"train": train, "validation": "dev/id_dev.csv", "test": "test/id_test.csv", "ood": "test/ood_test.csv"}
    return {split: Part(name, read) for split, name in names.items()}


_ag_file = github("mhjabreel/CharCnn_Keras", "555590db4219b1243abb1918effd6a7425a2d75f", "data/ag_news_csv")
_AG_TRAIN = _ag_file("train.csv", "76a0a2d2f92b286371fe4d4044640910a04a803fdd2538e0f3f29a5c6f6b672e", 29)
_AG_TEST = _ag_file("test.csv", "521465c2428ed7f02f8d6db6ffdd4b5447c1c701962353eb2c40d548c3c85699", 1.9)

# kFolden's OOD file is never paired with the four-class release: its texts are cleaned, and a detector would spot that.
AGNEWS = DataSet(
    name="agnews",
    classes=_AG_CLASSES,
    sizes={"train": 115778, "validation": 3994, "test": 3993, "ood": 3600},
    layouts=[
        authors("agnews_fm", _kfolden_parts("train/id_train.csv", _up_to_first_comma)),
        Layout(
            "kFolden's AGNews-FM",
            _kfolden_parts("train/train.csv", _whole_texts),
            manual=put(f"kFolden's AGNews-FM from {drive('1voZTH1m-lN5pCal_VppFz0hxtapilHua')}"),
            departure="texts are whole, where the paper's end at the first comma",
        ),
        Layout(
            "the four-class release",
            {
                "train": Part(_AG_TRAIN, _AG_CSV, _FROM_ONE, shuffled, per_class(1000)),
                "validation": Part(_AG_TRAIN, _AG_CSV, _FROM_ONE, shuffled, per_class(0, 1000)),
                "test": Part(_AG_TEST, _AG_CSV, _FROM_ONE, shuffled, per_class(0, 1000)),
                "ood": Part("ood.jsonl", JsonLines()),
            },
            manual='Write news of other topics, one {{"text": ...}} object a line, to {files} in {folder}.',
            departure=REBUILT,
        ),
        Layout(
            "JSON lines",
            {
                **converted("train.jsonl", "validation.jsonl", "ood.jsonl").parts,
                "test": Part("test.csv", _AG_CSV, _FROM_ONE),
            },
            departure=CONVERTED,
        ),
    ],
)

_NEWS_CLASSES = ["POLITICS", "WELLNESS", "ENTERTAINMENT", "TRAVEL", "STYLE & BEAUTY"]
_NEWS_NUMBERS = [str(number) for number in range(len(_NEWS_CLASSES))]


def _numbered(file: DataFile) -> Iterator[Example]:
    for row in Tabs(fields=2, text=(1,), label=0)(file):
        # Unchecked, a damaged label would pass for one of the other topics.
        if not (row.class_name or "").isdecimal():
            raise damaged(row.where, f"the label {row.label!r} is not a number")
        yield row


def _articles(file: DataFile) -> Iterator[Example]:
    for place, record in JsonLines().records(file, ["category", "headline", "short_description"]):
        yield Example(place, f"{record['headline']} {record['short_description']}".strip(), record["category"])


def _huffpost(version: str, manual: str | None = None) -> Layout:
    name = f"News_Category_Dataset_{version}.json"
    parts = {
        "train": Part(name, _articles, shuffled, percent(0, 80), only(*_NEWS_CLASSES)),
        "validation": Part(name, _articles, shuffled, percent(80, 90), only(*_NEWS_CLASSES)),
        "test": Part(name, _articles, shuffled, percent(90, 100), only(*_NEWS_CLASSES)),
        "ood": Part(name, _articles, shuffled, percent(90, 100), without(*_NEWS_CLASSES)),
    }
    return Layout(f"the publisher's file, {version}", parts, manual, departure=REBUILT)


NEWS_CATEGORY = DataSet(
    name="news_category",
    classes=_NEWS_CLASSES,
    sizes={"train": 68859, "validation": 8617, "test": 8684, "ood": 11402},
    layouts=[
        authors(
            "news_category",
            {
                "train": Part("train.csv", _numbered, only(*_NEWS_NUMBERS)),
                "validation": Part("dev.csv", _numbered, only(*_NEWS_NUMBERS)),
                "test": Part("test.csv", _numbered, only(*_NEWS_NUMBERS)),
                "ood": Part("test.csv", _numbered, without(*_NEWS_NUMBERS)),
            },
        ),
        _huffpost("v2"),
        _huffpost("v3", put("the data of https://www.kaggle.com/datasets/rmisra/news-category-dataset")),
        converted("train.jsonl", "validation.jsonl", "test.jsonl", "ood.jsonl", departure=CONVERTED),
    ],
)
