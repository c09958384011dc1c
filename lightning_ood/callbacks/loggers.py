"""Where a run's scalars go: always to `metrics.csv`, and by default to wandb."""

import csv
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import wandb
from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.utilities import rank_zero_info, rank_zero_only

from lightning_ood.files import write_text


class MetricsFile(Logger):
    """A CSV file with a column for each key. Unlike Lightning's `CSVLogger`, it keeps a resumed run's history."""

    name = "metrics"
    version = None

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._columns = ["epoch", "step"]
        self._rows: list[dict[str, Any]] = []

    def keep_before(self, step: int) -> None:
        """Take over the rows that a checkpoint at `step` had seen. The later ones will be logged again."""
        if step and self.path.is_file():
            with self.path.open(encoding="utf-8", newline="") as file:
                rows = [row for row in csv.DictReader(file) if int(row["step"] or step) < step]
            self._rows = [row for row in rows if not any(row[key] for key in row if key.startswith(("test/", "ood/")))]

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {**metrics, "step": step} | ({"epoch": f"{metrics['epoch']:.7g}"} if "epoch" in metrics else {})
        self._rows.append(row)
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
        """They are in `config.yaml`."""


def chosen_loggers(given: Any, folder: Path, name: str) -> list[Logger]:
    """Those that `trainer.logger` names, or by default wandb."""
    if given is None or given is True:
        name, project = os.environ.get("WANDB_NAME", name), os.environ.get("WANDB_PROJECT", "lightning_ood")
        return [WandbLogger(name=name, project=project, save_dir=folder)]
    return [given] if isinstance(given, Logger) else list(given or [])


@contextmanager
def wandb_running(loggers: Iterable[Logger], name: str, config: Mapping[str, Any]) -> Iterator[None]:
    """Open any wandb run, in the group of all seeds of this experiment, and close it, which Lightning does not."""
    with ExitStack() as stack:
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                stack.push(lambda failure, *_: wandb.finish(exit_code=1 if failure else 0))
                _start_wandb(logger, f"{name}-{config['recipe'][:6]}", config)
        yield


def _start_wandb(logger: WandbLogger, group: str, config: Mapping[str, Any]) -> None:
    """Open the logger's run: offline if it could otherwise only fail, or wait for a key at a prompt."""
    os.environ.setdefault("WANDB_SILENT", "true")  # Its closing summary would push the results off the screen.
    options = logger._wandb_init
    if options.get("anonymous") is None:  # Lightning always passes it, and wandb then warns that it has no effect.
        options.pop("anonymous", None)
    options["group"] = options.get("group") or os.environ.get("WANDB_RUN_GROUP", group)
    mode = options.get("mode") or ("offline" if logger._offline else wandb.Settings().mode)
    mode = os.environ.get("WANDB_MODE") or mode
    if mode not in ("offline", "dryrun", "disabled") and (obstacle := _obstacle()):
        options["mode"] = "offline"
        rank_zero_info(
            f"wandb is offline ({obstacle}). Upload later with: wandb sync {logger.save_dir}/wandb/latest-run"
        )
    run = logger.experiment
    run.config.update(dict(config), allow_val_change=True)
    plot_by_epoch(logger, ["val/accuracy", "val/macro_f1", "val/auroc", "val/loss"])
    if not run.offline and not run.disabled:
        rank_zero_info(f"wandb: {run.url}")


def plot_by_epoch(logger: Logger, keys: Iterable[str]) -> None:
    """Key by key: Lightning has put `*` on the step axis, and among patterns that match, wandb takes any."""
    if isinstance(logger, WandbLogger):
        for key in keys:
            logger.experiment.define_metric(key, step_metric="epoch")


def _obstacle() -> str | None:
    try:
        return None if wandb.login(prompt=False, verify=True) else "no API key"
    except wandb.Error:
        return "its server is out of reach or refused the key"
