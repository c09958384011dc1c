"""Locking a run directory for writing, without ever overwriting another run."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_ood.errors import UserError
from lightning_ood.files import clear_temporaries
from lightning_ood.identity import as_recorded
from lightning_ood.runs.directory import Run


class TakenError(UserError):
    """The folder holds another run, or another process is writing to it."""


@contextmanager
def lock_run(run: Run) -> Iterator[Run]:
    """Lock `run` against other writers. The operating system releases the lock if the process dies."""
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
    """Lock a folder that holds no run yet, and refuse one that does."""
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
    """Return a folder that is free or holds a run of this recipe, so that repeating a command continues its run.

    It is the `named` one, or else the first such among `default`, `default-2`, ... Every process finds the same.
    """
    for number in count(1):
        run = Run(Path(named).expanduser() if named else _numbered(default, number))
        before = run.read_recipe() if run.started else {}
        changes = recipe_changes(before, as_recorded(recipe, before))
        if not changes or not run.existing_entries():
            break
        if named:
            same_kind = before.keys() >= recipe.keys()
            held = f"a run with another recipe: {'; '.join(changes)}" if same_kind else "other work"
            raise TakenError(f"{run.path} holds {held}. Nothing there was changed. Choose another --run_dir.")
    return run


def _numbered(path: Path, number: int) -> Path:
    return path if number == 1 else path.with_name(f"{path.name}-{number}")


@contextmanager
def lock_first_free_run(path: Path) -> Iterator[Run]:
    """Lock `path` or, if that is taken, the first free one of `path-2`, `path-3`, ..."""
    with ExitStack() as stack:
        for number in count(1):
            try:
                run = stack.enter_context(lock_new_run(_numbered(path, number)))
            except TakenError:
                continue
            yield run
            return


def find_unfinished_run(path: Path) -> Path:
    """Return the one unfinished run among `path`, `path-2`, ..., which a command without `--run_dir` continues."""
    runs = takewhile(lambda run: run.path.exists(), (Run(_numbered(path, number)) for number in count(1)))
    unfinished = [run.path for run in runs if run.started and not run.finished]
    if len(unfinished) > 1:
        raise UserError(f"Several runs are unfinished: {', '.join(map(str, unfinished))}. Name one with --run_dir.")
    return unfinished[0] if unfinished else path


def recipe_changes(stored: Mapping[str, Any], recipe: Mapping[str, Any]) -> list[str]:
    """Describe where `recipe` differs from a stored `recipe.json`, ignoring the keys that only the file has."""
    return differences({key: stored.get(key) for key in recipe}, recipe)


def differences(old: Any, new: Any, key: str = "") -> list[str]:
    """Describe in words where two recipes differ.

    >>> differences({"model": {"lr": 1, "loss": "ce"}}, {"model": {"lr": 2, "loss": "ce"}})
    ['model.lr was 1 and is now 2']
    """
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        at = f"{key}." if key else ""
        return [each for name in {**old, **new} for each in differences(old.get(name), new.get(name), f"{at}{name}")]
    return [] if old == new else [f"{key} was {old!r} and is now {new!r}"]
