"""Taking a run directory for writing, without ever writing over another run."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_ood.errors import UserError
from lightning_ood.files import clear_temporaries
from lightning_ood.runs.directory import Run


class TakenError(UserError):
    """The folder holds another run, or another process is writing to it."""


@contextmanager
def lock_run(run: Run) -> Iterator[Run]:
    """Be the one writer of `run`. The lock is the operating system's, so it dies with the process."""
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        held = FileLock(run.path / ".lock").acquire(blocking=False)
    except Timeout:
        raise TakenError(
            f"Another process is writing to {run.path}. Wait for it, or use another folder. On a file system without "
            f"locks, a process that was killed leaves {run.path / '.lock'} behind: then delete that."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot write a run to {run.path}: {error.strerror}. Use another folder.") from error
    with held:
        for folder in run.own_folders():
            clear_temporaries(folder)
        yield run


@contextmanager
def lock_new_run(path: Path) -> Iterator[Run]:
    """Be the one writer of a folder that holds no run yet."""
    with lock_run(Run(path)) as run:
        if existing_entries := run.existing_entries():
            other = f" To continue that run: {run.resume_command}" if run.started and not run.finished else ""
            raise TakenError(
                f"{path} already holds {', '.join(existing_entries)}, and nothing there was changed. "
                f"Choose another --run_dir.{other}"
            )
        yield run


def default_path(name: str, seed: int | None) -> Path:
    return Path("runs", name, "unseeded" if seed is None else f"seed-{seed}")


def folder_for(recipe: Mapping[str, Any], default: Path, named: str | None) -> Run:
    """For a command that takes up its own work when it is given again: a folder that is free or has this recipe.

    It is the `named` one, or else the first such among `default`, `default-2`, ... Every process finds the same.
    """
    for number in count(1):
        run = Run(Path(named).expanduser() if named else _numbered(default, number))
        before = run.read_recipe() if run.started else {}
        changes = recipe_changes(before, recipe)
        if not changes or not run.existing_entries():
            break
        if named:
            held = (
                f"a run with another recipe: {'; '.join(changes)}" if before.keys() >= recipe.keys() else "other work"
            )
            raise TakenError(f"{run.path} holds {held}. Nothing there was changed. Choose another --run_dir.")
    return run


def _numbered(path: Path, number: int) -> Path:
    return path if number == 1 else path.with_name(f"{path.name}-{number}")


@contextmanager
def lock_first_free_run(path: Path) -> Iterator[Run]:
    """Start in `path` or, if that is taken, in the first free one of `path-2`, `path-3`, ..."""
    with ExitStack() as stack:
        for number in count(1):
            try:
                run = stack.enter_context(lock_new_run(_numbered(path, number)))
            except TakenError:
                continue
            yield run
            return


def find_unfinished_run(path: Path) -> Path:
    """The folder that a command without `--run_dir` continues: the one unfinished run among `path`, `path-2`, ..."""
    runs = takewhile(lambda run: run.path.exists(), (Run(_numbered(path, number)) for number in count(1)))
    unfinished = [run.path for run in runs if run.started and not run.finished]
    if len(unfinished) > 1:
        raise UserError(f"Several runs are unfinished: {', '.join(map(str, unfinished))}. Name one with --run_dir.")
    return unfinished[0] if unfinished else path


def recipe_changes(stored: Mapping[str, Any], recipe: Mapping[str, Any]) -> list[str]:
    """Where `recipe` differs from a run's `recipe.json`, which also holds keys that shape no result."""
    return differences({key: stored.get(key) for key in recipe}, recipe)


def differences(old: Any, new: Any, key: str = "") -> list[str]:
    """Where two recipes differ, in words.

    >>> differences({"model": {"lr": 1, "loss": "ce"}}, {"model": {"lr": 2, "loss": "ce"}})
    ['model.lr was 1 and is now 2']
    """
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return [
            difference
            for name in {**old, **new}
            for difference in differences(old.get(name), new.get(name), f"{key}.{name}" if key else name)
        ]
    return [] if old == new else [f"{key} was {old!r} and is now {new!r}"]
