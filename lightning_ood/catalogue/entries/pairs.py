"""The sentence pairs of the GAPX paper, with its label rules, and the sample that ships with the package."""

import re
from collections.abc import Iterator
from functools import cache
from random import Random

from lightning_ood.catalogue.dataset import DataSet, Download, File, Layout, Part, between
from lightning_ood.catalogue.entries.common import CONVERTED, github, shipped
from lightning_ood.catalogue.readers import Csv, DataFile, JsonLines, Parquet, Tabs, damaged
from lightning_ood.corpus.examples import Example

_SPLITS = ("train", "validation", "test")


def _converted(name: str, *splits: str, departure: str | None = None) -> Layout:
    parts = {split: Part(f"{split}.jsonl", JsonLines(text=("text1",), second="text2")) for split in splits}
    return Layout("JSON lines", parts, unpacked=f"pairs/{name}", departure=departure)


_qqp = github("galsang/BIMPM-pytorch", "3e2a8e16fbb483d309c9d9a089a88b7381e6ed00", ".data/quora")
_QQP_DEV = _qqp("dev.tsv", "2b57102923c55472fbb947353f1b00fae6daf35ca83e98bc9178727075efcdb5", 1.3)
_QQP_TEST = _qqp("test.tsv", "386d96e2aebfa9d429391ee8be41ff0e4f67d113d824f28ad9cffc93f16e554d", 1.3)
_QQP_ROWS = Tabs(fields=4, text=(1,), second=2, label=0)

QQP = DataSet(
    name="qqp",
    unit="pairs",
    sizes={"train": 10000, "validation": 2000, "test": 2000},
    layouts=[
        Layout(
            "the partition of Wang et al.",
            {
                "train": Part(_qqp("train.tsv", None, 50), _QQP_ROWS, between(0, 10000)),
                "validation": Part(_QQP_DEV, _QQP_ROWS, between(0, 2000)),
                "test": Part(_QQP_TEST, _QQP_ROWS, between(0, 2000)),
            },
            unpacked="pairs/qqp",
        ),
        _converted("qqp", *_SPLITS, departure="is a converted copy, whose training pairs may not be the paper's"),
    ],
)

_PAWS_ROWS = Tabs(fields=4, text=(1,), second=2, label=3, header=True)
_PAWS_PARQUET = Parquet(text=("sentence1",), second="sentence2")
_OTHER_ROWS = "is tested on other rows than the paper's"
_PAWS_TRAIN = Download(
    "https://huggingface.co/datasets/google-research-datasets/paws/resolve/161ece9501cf0a11f3e48bd356eaa82de46d6a09"
    "/labeled_final/train-00000-of-00001.parquet",
    "8dc9ad3e5f30ad9a86b290fe236d528ef23a5751fec9a35d99cbacf68ba277cf",
    8,
)
_paws = github("mizt07/paraphrase-generation", "7e426da9c9d3373dbc1e4d847160fd9b2f60a8b6", "data/paws")
_PAWS_WIKI = {
    "validation": _paws("dev.tsv", "ea2ac6cfbd1eec4788504576a710856d713e9fa244f108f49755453a40acebdb", 1.9),
    "test": _paws("test.tsv", "da26f2c41c2bca65438360c4f4ad4b752bdf298faee41d746df6ed5a277f5eb8", 1.9),
}
_PAWS_HELD_OUT = {split: Part(file, _PAWS_ROWS, between(0, 2000)) for split, file in _PAWS_WIKI.items()}
_PAWS_X = {"train": "train.tsv", "validation": "dev_2k.tsv", "test": "test_2k.tsv"}

PAWS = DataSet(
    name="paws",
    unit="pairs",
    sizes={"train": 49401, "validation": 2000, "test": 2000},
    layouts=[
        Layout(
            "PAWS-X's English files, as in the paper",
            {split: Part(name, _PAWS_ROWS) for split, name in _PAWS_X.items()},
            unpacked="pairs/paws",
        ),
        *(
            Layout("PAWS-Wiki", {"train": train, **_PAWS_HELD_OUT}, unpacked="pairs/paws", departure=_OTHER_ROWS)
            for train in (Part("train.tsv", _PAWS_ROWS), Part(File("train.parquet", _PAWS_TRAIN), _PAWS_PARQUET))
        ),
        _converted("paws", *_SPLITS, departure=CONVERTED),
    ],
)


def _clear_votes(rows: list[Example]) -> list[Example]:
    """Turn five annotators' votes, or an expert's mark, into a label: 4 or 5 is 1, 0 or 1 is 0, others are dropped."""
    kept = []
    for row in rows:
        if not (found := re.fullmatch(r"([0-5])|\(([0-5]), ?[0-5]\)", row.class_name or "")):
            raise damaged(row.where, f"the label {row.label!r} is neither votes, as in (4, 1), nor a mark from 0 to 5")
        if (votes := int(found[1] or found[2])) not in (2, 3):
            kept.append(row._replace(label=str(int(votes >= 4))))
    return kept


def _balanced(rows: list[Example]) -> list[Example]:
    """Keep every paraphrase, and a fixed draw of as many other pairs."""
    others = [number for number, row in enumerate(rows) if row.label == "0"]
    drawn = set(Random(42).sample(others, min(len(others), len(rows) - len(others))))
    return [row for number, row in enumerate(rows) if row.label == "1" or number in drawn]


_pit = github("cocoxu/twitterparaphrase", "4039beb7ce9505bdf84676a2b7595b484d203750", "SemEval-PIT2015/data")
_PIT_FILES = {  # The paper swaps the publisher's validation and test files.
    "validation": _pit("test.data", "2a234da3d86a97e69b6afe7e480f772093f54bc83b11affdba618b9c19cfc1e3", 0.4),
    "test": _pit("dev.data", "0169127ac96b8225b183b068e67f47999495ccbf83ad4a4d640694ff780a195d", 2.0),
    "train": _pit("train.data", None, 6),
}
_PIT_ROWS = Tabs(fields=7, text=(2,), second=3, label=4)

PIT = DataSet(
    name="pit",
    unit="pairs",
    sizes={"train": 5332, "validation": 350, "test": 1896},
    layouts=[
        Layout(
            "the publisher's files",
            {split: Part(file, _PIT_ROWS, _clear_votes, _balanced) for split, file in _PIT_FILES.items()},
            unpacked="pairs/pit",
            departure="has another draw of non-paraphrases than the paper's",
        ),
        _converted("pit", *_SPLITS, departure=CONVERTED),
    ],
)


def _rated_translations(ratings: DataFile) -> Iterator[Example]:
    """Pair each reference with a system's English translation, a paraphrase if it was rated above the mean."""
    texts = ratings.path.parents[1] / "input/wmt17-metrics-task-no-hybrids/wmt17-submitted-data/txt"

    @cache
    def lines(folder: str, *patterns: str) -> list[str]:
        path = next((path for pattern in patterns for path in sorted((texts / folder).glob(pattern))), None)
        if path is None:
            raise damaged(texts / folder / patterns[0], "it is missing; unpack the archive in `input` where it lies")
        return DataFile(path).text().split("\n")

    for place, line in list(ratings.lines())[1:]:
        try:
            languages, _, system, number, rating = line.split()
            row, label = int(number) - 1, str(int(float(rating) > 0))
        except ValueError:
            raise damaged(place, "expected LP, DATA, SYSTEM, SID and HUMAN, with spaces between them") from None
        if languages.endswith("-en") and "+" not in system:  # The paper skips ratings that several systems share.
            references = lines("references", f"newstest2017-{languages.replace('-', '')}-ref.en")
            # A submission can go by two names, but has one number. The online systems all have the number 0.
            names = [system] if system.endswith(".0") else [system, f"*.{system.rpartition('.')[2]}"]
            patterns = (f"newstest2017.{name}.{languages}" for name in names)
            outputs = lines(f"system-outputs/newstest2017/{languages}", *patterns)
            if not 0 <= row < min(len(references), len(outputs)):
                raise damaged(place, f"the texts of {system} have no line {number}")
            yield Example(place, references[row].strip(), label, second=outputs[row].strip())


WMT17 = DataSet(
    name="wmt17",
    unit="pairs",
    sizes={"test": 3793},
    layouts=[
        Layout(
            "the metrics task's package",
            {"test": Part("manual-evaluation/DA-seglevel.csv", _rated_translations)},
            manual="Fetch wmt17-metrics-task-package.tgz from https://www.statmt.org/wmt17/metrics-task.html and "
            "unpack it in {root}, so that {folder} holds {files}. Then unpack wmt17-metrics-task-no-hybrids.tgz in "
            "its folder `input`.",
            unpacked="wmt17-metrics-task-package",
        ),
        _converted("wmt17", "test", departure="is a converted copy, not the task's own text"),
    ],
)


def _shipped(name: str, files: dict[str, str]) -> DataSet:
    parts = {split: Part(f"{file}.csv", Csv(text=("text1",), second="text2")) for split, file in files.items()}
    return DataSet(name=name, unit="pairs", layouts=[shipped("quickstart_pairs", parts)])


QUESTIONS = _shipped("questions", {split: split for split in _SPLITS})
STATEMENTS = _shipped("statements", {"test": "statements"})
