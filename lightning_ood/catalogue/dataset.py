"""The types with which an entry describes a data set: its files, their readers, and the steps that make a split."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lightning_ood.catalogue.readers import damaged
from lightning_ood.corpus.examples import Example


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str | None  # If None, the reader must check what arrives.
    megabytes: float


@dataclass(frozen=True)
class File:
    """A file in a data set's folder or, with `member`, a file inside that archive."""

    name: str
    download: Download | None = None
    member: str | None = None

    def inside(self, member: str) -> "File":
        return replace(self, member=member)


# A reader takes one `DataFile` for each file of its part. Its labels are class names, or their positions in digits.
Reader = Callable[..., Iterable[Example]]
Step = Callable[[list[Example]], list[Example]]


class Part:
    """How to get one split: read these files, then apply each step in turn."""

    def __init__(self, files: str | File | Sequence[str | File], read: Reader, *steps: Step) -> None:
        listed = [files] if isinstance(files, str | File) else files
        self.files = tuple(File(file) if isinstance(file, str) else file for file in listed)
        self.read = read
        self.steps = steps


@dataclass(frozen=True)
class Layout:
    """One form in which a data set may lie on disk.

    Attributes:
        title: What listings call it.
        parts: How to get each split, such as `train`, `validation`, `test` and `ood`.
        manual: How to get the files that have no download, with `{root}`, `{folder}` and `{files}` for the data
            folder, this layout's folder and the missing files. Without it, the layout is never suggested.
        unpacked: Where the files land when their archive is unpacked in the data folder. They are found there as
            well as in the data set's own folder. An absolute path is for data that ships with the package.
        departure: How these rows differ from the paper's, other than in number.
    """

    title: str
    parts: Mapping[str, Part]
    manual: str | None = None
    unpacked: str | Path | None = None
    departure: str | None = None

    def files(self, splits: Iterable[str]) -> list[File]:
        """Return the files on disk that these splits need, each once."""
        return list(dict.fromkeys(replace(file, member=None) for split in splits for file in self.parts[split].files))


@dataclass(frozen=True, kw_only=True)
class DataSet:
    """A public data set, and the ways to read it.

    Attributes:
        name: Also the name of its folder.
        layouts: The forms that it may have on disk, starting with the one closest to the paper's rows.
        classes: In label order. If there are none, they are the sorted labels of the training split.
        sizes: The paper's number of texts in each split.
    """

    name: str
    layouts: Sequence[Layout]
    classes: Sequence[str] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    unit: str = "texts"


# The steps below turn a file's rows into a split. They give the same rows on every machine and for every run's seed.


def between(start: int, stop: int | None = None) -> Step:
    return lambda rows: rows[start:stop]


def percent(start: int, stop: int) -> Step:
    return lambda rows: rows[len(rows) * start // 100 : len(rows) * stop // 100]


def per_class(start: int, stop: int | None = None) -> Step:
    """Keep rows `start` to `stop` of each class."""

    def step(rows: list[Example]) -> list[Example]:
        seen: Counter[str | None] = Counter()
        kept = []
        for row in rows:
            if start <= seen[row.class_name] and (stop is None or seen[row.class_name] < stop):
                kept.append(row)
            seen[row.class_name] += 1
        return kept

    return step


def only(*labels: str) -> Step:
    return lambda rows: [row for row in rows if row.class_name in labels]


def without(*labels: str) -> Step:
    return lambda rows: [row for row in rows if row.class_name not in labels]


def renamed(labels: Mapping[str, str]) -> Step:
    """Translate the file's labels, each of which must be in `labels`."""

    def translate(row: Example) -> Example:
        if row.class_name is None or row.class_name not in labels:
            raise damaged(row.where, f"the label {row.class_name!r} is none of {', '.join(labels)}")
        return row._replace(label=labels[row.class_name])

    return lambda rows: [translate(row) for row in rows]
