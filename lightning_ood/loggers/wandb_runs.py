"""Choosing a run's loggers, and opening, resuming and closing its wandb run without ever prompting.

wandb is imported only for a run that logs to it.
"""

import json
import os
import re
import secrets
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any, cast

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.utilities import rank_zero_info

from lightning_ood.corpus.own import HOLDOUT
from lightning_ood.files import write_text
from lightning_ood.libraries import wandb_arguments
from lightning_ood.loggers.metrics_file import LoggedStep


def keep_data_private(loggers: Iterable[Logger]) -> None:
    """Keep each wandb run from collecting more than we log to it."""
    private = {
        "console": os.environ.get("WANDB_CONSOLE", "off"),  # Warnings quote rows, and `predict` prints them.
        "save_code": False,  # The code comes with a git diff, which can hold a data file.
        "x_disable_meta": True,  # The metadata holds the command line, which can name classes.
    }
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            options, _ = wandb_arguments(logger)
            own = options.get("settings") or {}  # The parser fills a config's `settings` up with wandb's defaults.
            options["settings"] = own | private if isinstance(own, dict) else own.model_copy(update=private)


def without_class_names(departures: Iterable[str]) -> list[str]:
    """Shorten the departures that name labels."""
    return [re.sub(rf"(?s)( as {HOLDOUT}:|, labelled) .*", r"\1 ...", note) for note in departures]


@contextmanager
def wandb_running(
    loggers: Iterable[Logger], folder: Path, name: str, config: Mapping[str, Any], history: Sequence[LoggedStep] = ()
) -> Iterator[None]:
    """Open the wandb run, if any, in one group with the experiment's other seeds. Close it, as Lightning does not.

    `history` is what the run in `folder` had logged before it was stopped.
    """
    with ExitStack() as stack:
        for logger in loggers:
            if isinstance(logger, WandbLogger):
                stack.push(_close)
                _start(logger, folder, f"{name}-{config['recipe'][:6]}", config, history)
        yield


def _close(failure: object, *_: object) -> None:
    import wandb

    try:
        wandb.finish(exit_code=1 if failure else 0)
    except ConnectionError:  # A scheduler's SIGTERM also ends wandb's own process.
        with suppress(ConnectionError):
            wandb.teardown()  # Or it would try again at exit, with a traceback.


def _start(
    logger: WandbLogger, folder: Path, group: str, config: Mapping[str, Any], history: Sequence[LoggedStep]
) -> None:
    """Start the wandb run. It is offline if going online would fail, or would prompt for a key."""
    import wandb

    os.environ.setdefault("WANDB_SILENT", "true")  # Its closing summary would push the results off the screen.
    keep_data_private([logger])
    options, made_offline = wandb_arguments(logger)
    if options.get("anonymous") is None:  # Lightning always passes it, and wandb then warns that it has no effect.
        options.pop("anonymous", None)
    if options.get("dir"):  # wandb's own process stays in the folder that it was started from.
        options["dir"] = str(Path(options["dir"]).absolute())
    options["group"] = options.get("group") or os.environ.get("WANDB_RUN_GROUP", group)
    mode = options.get("mode") or ("offline" if made_offline else wandb.Settings().mode)
    mode = os.environ.get("WANDB_MODE") or mode
    if mode == "disabled":
        return
    offline = "as asked" if mode in ("offline", "dryrun") else _why_not_online()
    named = options.get("id")

    def open_run(online: bool) -> tuple[Any, bool]:
        options.update({"id": named} | ({} if online else {"mode": "offline", "resume": None}))
        resumed = _identify(options, folder, Path(logger.save_dir or "."), online, continued=bool(history))
        return logger.experiment, resumed

    try:
        run, resumed = open_run(online=not offline)
    except wandb.Error as error:  # A key can be valid, and still not be allowed to write to the project.
        if offline:
            raise
        offline = "the run could not start online: " + str(error).strip().partition("\n")[0]
        wandb.teardown()
        run, resumed = open_run(online=False)
    run.config.update({**config, "departures": without_class_names(config["departures"])}, allow_val_change=True)
    plot_by_epoch(logger, ["val/accuracy", "val/macro_f1", "val/auroc", "val/loss"])
    for step, metrics in () if resumed else history:
        plot_by_epoch(logger, [key for key in metrics if key.startswith(("track/", "probe/", "cka/"))])
        logger.log_metrics(metrics, step)
    upload = shlex.join(["wandb", "sync", str(Path(logger.save_dir or ".", "wandb", "latest-run"))])
    rank_zero_info(f"wandb is offline ({offline}). Upload later with: {upload}" if offline else f"wandb: {run.url}")


def _identify(options: dict[str, Any], folder: Path, save_dir: Path, online: bool, continued: bool) -> bool:
    """Set the wandb run's id in `options`, and return whether the server already has its history.

    wandb cannot join the parts of an offline run. So an earlier part is moved to where `wandb sync` will not find it,
    and a new run takes its place.
    """
    record = folder / "wandb" / "id.json"
    before = json.loads(record.read_bytes()) if record.is_file() else {"id": None, "online": False}
    resumed = continued and online and before["online"]
    for part in save_dir.glob(f"wandb/offline-run-*-{before['id']}"):
        (stopped := save_dir / "wandb-stopped").mkdir(exist_ok=True)
        part.rename(stopped / part.name)
    named = options.get("id") or os.environ.get("WANDB_RUN_ID")
    options["id"] = named or (before["id"] if resumed else secrets.token_hex(4))
    write_text(record, json.dumps({"id": options["id"], "online": online}))
    return bool(resumed and options["id"] == before["id"])


def _why_not_online() -> str | None:
    """Return why the run cannot be online, or None if nothing is known to prevent it."""
    import wandb

    try:
        if "prompt" in signature(wandb.login).parameters:
            return None if wandb.login(prompt=False, verify=True) else "no API key"
        # An older wandb prompts unless it has a key.
        return None if wandb.api.api_key and wandb.login(verify=True) else "no API key"
    except wandb.Error:
        return "its server is out of reach or refused the key"


def chosen_loggers(given: Any, folder: Path, name: str) -> list[Logger]:
    """Return the loggers that `trainer.logger` names. The default is wandb, if it is installed."""
    if given is None or given is True:
        if not find_spec("wandb"):
            return []
        name, project = os.environ.get("WANDB_NAME", name), os.environ.get("WANDB_PROJECT", "lightning_ood")
        return [WandbLogger(name=name, project=project, save_dir=folder)]
    return [given] if isinstance(given, Logger) else list(given or [])


def _is_a(logger: Logger, name: str) -> bool:
    """Compare by name, since `lightning.pytorch` has its own copy of each class."""
    return any(kind.__name__ == name for kind in type(logger).__mro__)


def plot_by_epoch(logger: Logger, keys: Iterable[str]) -> None:
    """Have wandb plot each key against the epoch. A pattern could lose to the `*` that Lightning plots by step."""
    if _is_a(logger, "WandbLogger"):
        for key in keys:
            cast(WandbLogger, logger).experiment.define_metric(key, step_metric="epoch")


def log_to_all_loggers(trainer: Trainer, metrics: Mapping[str, float], epoch: float, steps: int) -> None:
    """Log straight to the loggers, since `LightningModule.log` works only in some hooks."""
    for logger in trainer.loggers:
        plot_by_epoch(logger, metrics)
        own = metrics
        if _is_a(logger, "MLFlowLogger"):  # Lightning would drop what MLflow refuses in a name, and warn each time.
            own = {re.sub(r"[^a-zA-Z0-9_/. -]", "_", key): value for key, value in metrics.items()}
        logger.log_metrics({"epoch": epoch, **own}, step=max(steps - 1, 0))
        logger.save()
