"""The cross-task setting: 20 Newsgroups, and five sets that only ever serve as OOD text."""

import re
from collections.abc import Iterator
from functools import partial

from lightning_ood.catalogue.dataset import DataSet, File, Layout, Part, between, percent, without
from lightning_ood.catalogue.entries.common import authors, converted, github, hosted
from lightning_ood.catalogue.readers import DataFile, JsonLines, Tabs, damaged, label_then_text, plain_lines
from lightning_ood.corpus.examples import Example
from lightning_ood.corpus.sampling import shuffled


def _posts(half: str, file: DataFile) -> list[Example]:
    """Read one half of the "bydate" archive, in the default order of scikit-learn's `fetch_20newsgroups`."""
    from numpy.random import RandomState

    wanted = re.compile(rf"(^|/)20news-bydate-{half}/[^/]+/\d+$")
    posts = sorted(file.members(wanted.search), key=lambda post: post[0].split("/"))
    rows = [Example(f"{name} in {file}", data.decode("latin-1"), name.split("/")[-2]) for name, data in posts]
    # scikit-learn shuffles twice, and the paper's cut into train and validation depends on the result.
    for seed in (0, 42):
        rows = [rows[position] for position in RandomState(seed).permutation(len(rows))]
    return rows


_TRAIN_POSTS = partial(_posts, "train")
# The address and checksum are scikit-learn's.
_BYDATE = hosted(
    "https://ndownloader.figshare.com/files/5975967",
    "8f1b2514ca22a5ade8fbb9cfa5727df95fa587f4c87b786e15c759fa66d95610",
    14,
    name="20news-bydate.tar.gz",
)

NEWSGROUPS = DataSet(
    name="20newsgroups",
    classes=[
        "alt.atheism",
        "comp.graphics",
        "comp.os.ms-windows.misc",
        "comp.sys.ibm.pc.hardware",
        "comp.sys.mac.hardware",
        "comp.windows.x",
        "misc.forsale",
        "rec.autos",
        "rec.motorcycles",
        "rec.sport.baseball",
        "rec.sport.hockey",
        "sci.crypt",
        "sci.electronics",
        "sci.med",
        "sci.space",
        "soc.religion.christian",
        "talk.politics.guns",
        "talk.politics.mideast",
        "talk.politics.misc",
        "talk.religion.misc",
    ],
    sizes={"train": 10182, "validation": 1132, "test": 7532},
    layouts=[
        converted("train.jsonl.gz", "validation.jsonl", "test.jsonl.gz"),
        Layout(
            "the publisher's archive",
            {
                "train": Part(_BYDATE, _TRAIN_POSTS, percent(0, 90)),
                "validation": Part(_BYDATE, _TRAIN_POSTS, percent(90, 100)),
                "test": Part(_BYDATE, partial(_posts, "test")),
            },
        ),
    ],
)


def _second_field(file: DataFile) -> Iterator[Example]:
    """Read a label and a question, which the paper ends at the next comma."""
    for place, line in file.lines():
        fields = line.strip().split(",")
        if len(fields) < 2:
            raise damaged(place, "expected a label, a comma and a text")
        yield Example(place, fields[1])


_trec = github("harvardnlp/sent-conv-torch", "d61ded09c99c0199d8c5bca946cd65864de2b296", "data/raw")
_TREC_TEST = _trec("TREC.test", "033f22c028c2bbba9ca682f68ffe204dc1aa6e1cf35dd6207f2d4ca67f0d0e8e", 0.02)
_TREC_10 = File("TREC_10.label", _TREC_TEST.download)  # It is saved under the publisher's name.

TREC = DataSet(
    name="trec",
    sizes={"test": 500},
    layouts=[
        authors("trec", {"test": Part("test.csv", _second_field)}),
        Layout("the publisher's file", {"test": Part(_TREC_10, label_then_text)}),
    ],
)

_multi30k = github("multi30k/dataset", "a3d2e0d26b56f3846f66a952536ffed4e401d05a", "data/task1/raw")
# What the paper calls the test set has the size of the validation split.
_CAPTIONS = _multi30k("val.en.gz", "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28", 0.02)

MULTI30K = DataSet(
    name="multi30k",
    sizes={"test": 1014},
    layouts=[
        authors("multi30k", {"test": Part("test.txt", plain_lines)}),
        Layout("the publisher's file", {"test": Part(_CAPTIONS, plain_lines)}),
    ],
)


def _segments(file: DataFile) -> Iterator[Example]:
    """Read WMT's SGML, which has one segment per line and is not valid XML."""
    for place, line in file.lines():
        if segment := re.fullmatch(r"<seg [^>]*>(.*)</seg>", line.strip()):
            yield Example(place, segment[1].strip())
        elif line.lstrip().startswith("<seg"):
            raise damaged(place, "the segment has no end tag")


# WMT19's development sets hold the test sets of the years before. The checksum is the one in huggingface/datasets.
_WMT_DEV = hosted(
    "https://huggingface.co/datasets/wmt/wmt19/resolve/main-zip/translation-task/dev.zip",
    "d796e363740fdc4261aa6f5a3d2f8223e3adaee7d737b7724863325b8956dfd1",
    39,
)
_NEWSTEST = "newstest2016-deen-ref.en.sgm"
_FIRST_2000 = between(0, 2000)
_UNTOKENISED = "is untokenised newstest2016, not the paper's file"

WMT16 = DataSet(
    name="wmt16",
    sizes={"test": 2000},
    layouts=[
        authors("wmt16", {"test": Part("test.txt", plain_lines, _FIRST_2000)}),
        Layout("JSON lines", {"test": Part("test.jsonl", JsonLines(), _FIRST_2000)}, departure=_UNTOKENISED),
        Layout("the publisher's file", {"test": Part(_NEWSTEST, _segments, _FIRST_2000)}, departure=_UNTOKENISED),
        Layout(
            "the publisher's archive",
            {"test": Part(_WMT_DEV.inside(f"dev/{_NEWSTEST}"), _segments, _FIRST_2000)},
            departure=_UNTOKENISED,
        ),
    ],
)

# The checksum is the one in TensorFlow Datasets.
_GLUE_RTE = hosted(
    "https://dl.fbaipublicfiles.com/glue/data/RTE.zip",
    "6bf86de103ecd335f3441bd43574d23fef87ecc695977a63b82d5efb206556ee",
    0.7,
)
_RTE_PAIRS = Tabs(fields=3, text=(1, 2), header=True)

RTE = DataSet(
    name="rte",
    sizes={"test": 3000},
    layouts=[
        authors("RTE", {"test": Part("test.tsv", _RTE_PAIRS)}),
        converted("test.jsonl"),
        Layout("GLUE's archive", {"test": Part(_GLUE_RTE.inside("RTE/test.tsv"), _RTE_PAIRS)}),
    ],
)

# The checksum is the one in huggingface/datasets.
_SNLI_ZIP = hosted(
    "https://nlp.stanford.edu/projects/snli/snli_1.0.zip",
    "afb3d70a5af5d8de0d9d81e2637e0fb8c22d1235c2749d83125ca43dab0dbd3e",
    95,
)
_SNLI_PAIRS = JsonLines(text=("sentence1", "sentence2"), label="gold_label")
_SAMPLED = "is a fixed sample of the test pairs, not the paper's"

# Neighbouring pairs share a premise, so the first 2,000 would be less varied than a sample.
SNLI = DataSet(
    name="snli",
    sizes={"test": 2000},
    layouts=[
        authors("snli", {"test": Part("test.txt", plain_lines)}),
        Layout("JSON lines", {"test": Part("test.jsonl", JsonLines(), shuffled, _FIRST_2000)}, departure=_SAMPLED),
        Layout(
            "the publisher's archive",
            {"test": Part(_SNLI_ZIP.inside("snli_1.0_test.jsonl"), _SNLI_PAIRS, without("-"), shuffled, _FIRST_2000)},
            departure=_SAMPLED,
        ),
    ],
)
