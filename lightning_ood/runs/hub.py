"""A saved guard as a repository on the Hugging Face Hub, which is named `hf://ORG/NAME[@REVISION]`."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_ood.errors import UserError
from lightning_ood.hub_access import hub_answers

PREFIX = "hf://"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}

log = logging.getLogger(__name__)


class HubName(str):
    """`hf://ORG/NAME[@REVISION]`."""

    @property
    def repository(self) -> str:
        return self.removeprefix(PREFIX).partition("@")[0]

    @property
    def revision(self) -> str | None:
        return self.partition("@")[2] or None


def location(given: str | os.PathLike[str], revision: str | None = None) -> Path | HubName:
    """Return what a user gave as a path, unless `hf://`, a commit's whole hash or `revision` puts it on the Hub.

    `ORG/NAME` alone is a path. From the wrong folder, it would otherwise download a stranger's files.

    >>> [isinstance(location(each), HubName) for each in ("hf://org/name", "org/name", "org/name@v2")]
    [True, False, False]
    """
    if isinstance(given, str):
        name, _, own_revision = given.removeprefix(PREFIX).partition("@")
        is_pinned = REPOSITORY.fullmatch(name) and (revision or re.fullmatch("[0-9a-f]{40}", own_revision))
        if (given.startswith(PREFIX) or is_pinned) and not (revision and own_revision):
            return HubName(f"{PREFIX}{name}@{revision or own_revision}".removesuffix("@"))
    if revision:
        raise UserError("`revision` goes with a plain hf://ORG/NAME on the Hub. Give one, or leave it out.")
    return Path(given)


def hint(missing: Path) -> str:
    """Say how to name a repository, if the `missing` folder could be meant as one."""
    name = missing.as_posix()
    could_be_one = REPOSITORY.fullmatch(name.partition("@")[0])
    return f" For one on the Hugging Face Hub, write {PREFIX}{name}." if could_be_one else ""


def download(name: HubName, kind: str) -> Path:
    """Return the repository's folder in the Hub's cache. Only if the Hub is out of reach is an earlier one used."""
    from huggingface_hub import HfApi

    with _explaining(f"The Hugging Face Hub gave no {kind} named {name}"):
        reached = hub_answers(lambda: HfApi().model_info(name.repository, revision=name.revision))
        folder = Path(
            HfApi().snapshot_download(
                name.repository,
                revision=name.revision,
                allow_patterns=[f"{kind}.json", "parts-*", f"{kind}/*"],
                local_files_only=not reached,
            )
        )
    if not reached:
        log.warning("The Hugging Face Hub cannot be reached. Using %s@%s from the cache.", name.repository, folder.name)
    if not any((each / f"{kind}.json").is_file() for each in (folder, folder / kind)):
        raise UserError(f"{name} on the Hugging Face Hub holds no {kind}. Name a repository that has a {kind}.json.")
    return folder


def upload(folder: Path, name: str, private: bool, branch: str | None, token: str | None) -> str:
    """Replace the repository's guard in one commit, and return `hf://NAME@COMMIT`."""
    from huggingface_hub import HfApi

    api = HfApi(token=token)
    with _explaining(f"Cannot push the guard to {name}"):
        name = api.create_repo(name, private=private, exist_ok=True).repo_id
        found = api.model_info(name)
        if private and not found.private:
            raise UserError(
                f"{name} exists and is public, and a guard holds its training texts' features. Nothing was uploaded. "
                "Make the repository private, or pass private=False."
            )
        files = {file.rfilename for file in found.siblings or ()}
        if files - _IN_A_NEW_REPOSITORY and "guard.json" not in files:
            raise UserError(f"{name} holds something other than a guard, so it was left alone. Name a new repository.")
        if branch:
            api.create_branch(name, branch=branch, exist_ok=True)
        commit = api.upload_folder(
            repo_id=name, folder_path=folder, revision=branch, delete_patterns="parts-*", commit_message="Save a guard"
        )
    return f"{PREFIX}{name}@{commit.oid}"


@contextmanager
def _explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The library passes on the errors of its HTTP client and of the disk as they are.
        cause = " ".join(str(error).split())[:300].rstrip(". ") or type(error).__name__
        raise UserError(
            f"{failure} ({cause}). Check the spelling and the connection, and log in with `hf auth login` or HF_TOKEN."
        ) from error
