"""The terms in which a catalogue entry describes a data set."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    """One text, with the place that an error message names. A label is a class's name or its position in digits."""

    place: str
    text: str
    label: str | None = None
    second: str = ""  # Of a sentence pair.


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str | None  # With none, the reader must check what arrives.
    megabytes: float


@dataclass(frozen=True)
class File:
    """A file in a data set's folder or, with `member`, a file inside that archive."""

    name: str
    download: Download | None = None
    member: str | None = None

    def inside(self, member: str) -> "File":
        return replace(self, member=member)


# A reader takes one `Source` for each file of its part.
Reader = Callable[..., Iterable[Row]]
Cut = Callable[[list[Row]], list[Row]]


class Part:
    """How to get one split: read these files, then apply each cut in turn."""

    def __init__(self, files: str | File | Sequence[str | File], read: Reader, *cuts: Cut) -> None:
        listed = [files] if isinstance(files, str | File) else files
        self.files = tuple(File(file) if isinstance(file, str) else file for file in listed)
        self.read = read
        self.cuts = cuts


@dataclass(frozen=True)
class Layout:
    """One form in which a data set may lie on disk.

    Attributes:
        title: What listings call it.
        parts: By split: `train`, `validation`, `test`, `ood`.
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
        """The files on disk that these splits need, each once."""
        return list(dict.fromkeys(replace(file, member=None) for split in splits for file in self.parts[split].files))


@dataclass(frozen=True, kw_only=True)
class DataSet:
    """A catalogue entry.

    Attributes:
        name: Also the name of its folder.
        layouts: The closest to the paper's rows first.
        classes: In label order. If there are none, they are the sorted labels of the training split.
        sizes: The paper's number of texts in each split.
    """

    name: str
    layouts: Sequence[Layout]
    classes: Sequence[str] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    unit: str = "texts"
