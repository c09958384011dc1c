"""`metrics.csv`, which gets every scalar that a run logs."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only

from lightning_ood.files import write_text

LoggedStep = tuple[int, dict[str, float]]  # A step, and what was logged for it.


def read_rows(path: Path, before: int, without: tuple[str, ...] = ()) -> list[LoggedStep]:
    """Return what training logged before step `before`, leaving out the keys that start with one of `without`."""
    # A kill can cut the last line short.
    text = path.read_text(encoding="utf-8").rpartition("\n")[0] if path.is_file() else ""
    rows = []
    for cells in csv.DictReader(io.StringIO(text)):
        step = int(cells.pop("step") or before)
        metrics = {key: float(cell) for key, cell in cells.items() if cell}
        if step < before and not any(key.startswith(("test/", "ood/", "transfer/")) for key in metrics):
            rows.append((step, {key: value for key, value in metrics.items() if not key.startswith(without)}))
    return [(step, metrics) for step, metrics in rows if metrics.keys() - {"epoch"}]


class MetricsFile(Logger):
    """A CSV file with a column for each key. Unlike Lightning's `CSVLogger`, it keeps a resumed run's history."""

    name = "metrics"
    version = None

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._columns = ["epoch", "step"]
        self._rows: list[dict[str, Any]] = []

    def begin_with(self, history: Iterable[LoggedStep]) -> None:
        """Set the rows that the file starts with. It is rewritten only when the next row is logged."""
        self._rows = [_cells(metrics, step) for step, metrics in history]

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._rows.append(row := _cells(metrics, step))
        text = io.StringIO()
        if row.keys() <= set(self._columns):
            csv.DictWriter(text, self._columns, lineterminator="\n").writerow(row)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(text.getvalue())
        else:
            self._columns = list(dict.fromkeys([*self._columns, *(key for row in self._rows for key in row)]))
            writer = csv.DictWriter(text, self._columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(self._rows)
            write_text(self.path, text.getvalue())

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since `config.yaml` has them."""


def _cells(metrics: Mapping[str, float], step: int | None) -> dict[str, Any]:
    cells = {key: float(value) for key, value in metrics.items()}
    return cells | {"step": step} | ({"epoch": f"{cells['epoch']:.7g}"} if "epoch" in cells else {})
