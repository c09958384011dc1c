"""The files of one run."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lightning_ood import __version__
from lightning_ood.corpus.splits import Pairs, Split
from lightning_ood.errors import UserError
from lightning_ood.files import digest, replacing, write_text

FORMAT = 1
_ENTRIES = (
    "results.json",
    "recipe.json",
    "config.yaml",
    "metrics.csv",
    "checkpoints",
    "features",
    "scores",
    "texts",
    "guard",
    "models",
    "predictor",
    "report.html",
)


def split_digest(split: Split) -> str:
    return digest(split.content)


def check_format(found: object, path: Path) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} has no format version, so lightning_ood did not write it. Name a run's own file.")
    if found > FORMAT:
        raise UserError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade lightning_ood.")


@dataclass(frozen=True)
class Run:
    """A run directory. `results.json` is written last, and marks the run as finished."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def guard(self) -> Path:
        return self.path / "guard"

    @property
    def predictor(self) -> Path:
        return self.path / "predictor"

    def model(self, role: str) -> "Run":
        """Return the run of one of the four models inside a run of `paraphrase fit`."""
        return Run(self.path / "models" / role)

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    def features(self, split: str, view: object) -> Path:
        return self.path / "features" / split / f"{view}.safetensors"

    @property
    def started(self) -> bool:
        return (self.path / "recipe.json").is_file()

    @property
    def resume_command(self) -> str:
        """The command that continues this run, or the `paraphrase fit` that it is a part of."""
        if self.path.parent.name == "models" and (whole := Run(self.path.parents[1])).started:
            return whole.resume_command
        if self.started and "rca" in self.read_recipe():
            return "lightning paraphrase rca " + shlex.join(["--config", str(self.config), "--run_dir", str(self.path)])
        return shlex.join(["lightning", "fit", "--config", str(self.config), "--ckpt_path", "last"])

    def scoring(self, alpha: float) -> str:
        """Return the command that scores a file with this run's guard."""
        return shlex.join(["lightning", "score", str(self.path), "FILE", "--alpha", f"{alpha:g}"])

    @property
    def finished(self) -> bool:
        return (self.path / "results.json").is_file()

    def existing_entries(self) -> list[str]:
        """List the files and folders here that a new run would overwrite."""
        return [name for name in _ENTRIES if (self.path / name).exists()]

    def own_folders(self) -> list[Path]:
        """List the subfolders that only the holder of the run's lock writes to."""
        return [*(self.path / name for name in ("checkpoints", "scores", "texts")), *self.path.glob("features/*/")]

    def read_results(self) -> dict[str, Any]:
        if self.finished:
            return self._read_json("results.json")
        if self.started:
            raise UserError(f"The run in {self.path} has not finished. Continue it: {self.resume_command}")
        raise UserError(f"{self.path} holds no run. Name a folder with a results.json, such as runs/sst2/seed-0.")

    def write_results(self, results: Mapping[str, Any]) -> None:
        self._write_json("results.json", results)

    def read_recipe(self) -> dict[str, Any]:
        return self._read_json("recipe.json")

    def write_recipe(self, recipe: Mapping[str, Any]) -> None:
        self._write_json("recipe.json", recipe)

    def read_split(self, name: str) -> Split:
        columns = self._read_table("texts", name)
        if "text2" in columns:
            return Pairs(columns["text"], columns["label"], seconds=columns["text2"])
        return Split(columns["text"], columns.get("label"))

    def write_split(self, name: str, split: Split) -> None:
        columns = {"text": split.texts, "text2": getattr(split, "seconds", None), "label": split.labels}
        self._write_table("texts", name, {key: values for key, values in columns.items() if values})

    def read_scores(self, split: str) -> dict[str, list[Any]]:
        return self._read_table("scores", split)

    def write_scores(self, split: str, columns: Mapping[str, Any]) -> None:
        self._write_table("scores", split, columns)

    def _read_json(self, name: str) -> dict[str, Any]:
        path = self.path / name
        try:
            content = dict(json.loads(path.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError) as error:
            raise _unreadable(path, error) from error
        check_format(content.get("format"), path)
        return content

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        stamped = {"format": FORMAT, "version": __version__, **content}
        write_text(self.path / name, json.dumps(stamped, indent=2, ensure_ascii=False, allow_nan=False) + "\n")

    def _read_table(self, folder: str, name: str) -> dict[str, list[Any]]:
        path = self.path / folder / f"{name}.parquet"
        try:
            with path.open("rb") as file:
                return dict(pq.ParquetFile(file).read().to_pydict())
        except (OSError, pa.ArrowException) as error:
            raise _unreadable(path, error) from error

    def _write_table(self, folder: str, name: str, columns: Mapping[str, Any]) -> None:
        with replacing(self.path / folder / f"{name}.parquet") as temporary, temporary.open("wb") as file:
            pq.write_table(pa.table(dict(columns), metadata={"format": str(FORMAT)}), file)


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """Return each run, finished or not, in and below these folders."""
    found: dict[Path, Run] = {}
    for path in map(Path.expanduser, paths):
        runs = []
        for folder, below, _ in os.walk(path):
            run = Run(Path(folder))
            if is_run := run.started or run.finished:
                runs.append(run)
            below[:] = [] if is_run else sorted(name for name in below if not name.startswith("."))
        if not runs:
            Run(path).read_results()  # Raises the error for a folder with no run.
        found |= {run.path.resolve(): run for run in runs}
    return list(found.values())


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read {path}: {error}. Restore the file from a copy, or run fit again in a new folder.")
