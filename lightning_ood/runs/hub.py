"""A saved guard as a repository on the Hugging Face Hub, which is named `ORG/NAME[@REVISION]`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_ood.errors import UserError

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?:@.+)?", re.ASCII)
_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}


def is_hub_name(path: Path) -> bool:
    """Return whether `path` has the form of a name on the Hub. One that starts with an existing folder is a path."""
    return bool(_NAME.fullmatch(path.as_posix())) and path.suffix != ".json" and not os.path.lexists(path.parts[0])


def location(given: str | os.PathLike[str]) -> Path:
    """Return what a user gave as a path. `./a/b` and a `Path` mean a folder, so they must not pass for a Hub name."""
    path, may_be_name = Path(given), isinstance(given, str) and not given.startswith(".")
    return path.absolute() if is_hub_name(path) and not may_be_name else path


def download(path: Path, kind: str) -> Path:
    """Return the repository's folder in the Hub's cache. Without a network, an earlier download is used."""
    from huggingface_hub import HfApi

    name, _, revision = path.as_posix().partition("@")
    with _explaining(
        f"There is no folder {path} in {Path.cwd()}, and the Hugging Face Hub gave no {kind} of that name"
    ):
        wanted = [f"{kind}.json", "parts-*", f"{kind}/*"]
        folder = Path(HfApi().snapshot_download(name, revision=revision or None, allow_patterns=wanted))
    if not any((each / f"{kind}.json").is_file() for each in (folder, folder / kind)):
        raise UserError(f"{path} on the Hugging Face Hub holds no {kind}. Name a repository that has a {kind}.json.")
    return folder


def upload(folder: Path, name: str, private: bool, branch: str | None, token: str | None) -> str:
    """Replace the repository's guard in one commit, and return `NAME@COMMIT`."""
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
    return f"{name}@{commit.oid}"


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
