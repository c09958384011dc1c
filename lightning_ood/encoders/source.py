"""Where a model's files are: in a folder, on the Hugging Face Hub, or in the cache of earlier downloads."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError

from lightning_ood.errors import UserError
from lightning_ood.hub_access import hub_answers

NAMED_ENCODERS = {
    "fast": "sentence-transformers/all-MiniLM-L6-v2",
    "accurate": "sentence-transformers/all-mpnet-base-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
_CONFIG = "config.json"

log = logging.getLogger(__name__)


def as_backbone(given: str | os.PathLike[str]) -> str:
    """Return a `Path` as an absolute path, so that it cannot pass for a name on the Hub. A string stays as it is."""
    return given if isinstance(given, str) else str(Path(given).absolute())


@dataclass(frozen=True)
class Source:
    """Where to load a model from.

    Attributes:
        name: A folder, or a name on the Hub.
        from_cache: Whether the folder is an earlier download, which holds only the files that were needed then.
    """

    name: str
    revision: str | None = None
    from_cache: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """The arguments with which the Hugging Face libraries load it."""
        return {"revision": self.revision, "local_files_only": _is_folder(self.name), "trust_remote_code": False}

    def file(self, name: str) -> Path | None:
        """Return one of the model's files, or None if it is not there."""
        if _is_folder(self.name):
            return path if (path := Path(self.name, name)).is_file() else None
        try:
            # A download alone would answer a failure with a cached file, or report it like a missing file.
            _ask_for(self, name)
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            self._mark_as_absent(name)
            return None
        return Path(hf_hub_download(self.name, name, revision=self.revision))

    def may_have(self, name: str) -> bool:
        """Return whether the Hub may have a file that is not there."""
        # Every repository has a .gitattributes, and only a download of the whole repository fetches it.
        return self.from_cache and not self.file(".gitattributes") and not _absence_mark(Path(self.name), name).exists()

    def _mark_as_absent(self, name: str) -> None:
        """For later offline use. The Hub's client leaves no such mark if a mirror answers."""
        if folder := _cached_folder(self.name, self.revision):
            mark = _absence_mark(folder, name)
            with suppress(OSError):  # A shared cache may be read-only.
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


def find_model(backbone: str) -> Source:
    """Find a folder, a `NAME[@REVISION]` on the Hub, or one of `NAMED_ENCODERS`. A folder of that name comes first.

    The Hub's client answers every refusal with its cached copy, which may be stale. So the Hub is asked here first.
    """
    if _is_folder(backbone):
        return Source(backbone)
    name, _, revision = backbone.partition("@")
    if is_written_as_path(name):
        raise NotADirectoryError("it is not a folder.")
    on_hub = Source(NAMED_ENCODERS.get(name, name), revision or None)
    if not (cached := _cached_folder(on_hub.name, on_hub.revision)):
        return on_hub
    if not constants.HF_HUB_OFFLINE:
        try:
            if hub_answers(lambda: _ask_for(on_hub, _CONFIG)):
                return on_hub
        except HfHubHTTPError as error:
            raise UserError(
                f"Cannot load the model {backbone!r}: the Hugging Face Hub no longer gives it (HTTP "
                f"{error.response.status_code}), so the cached copy may be out of date.\nCheck its name and revision, "
                "and log in again with `hf auth login` or HF_TOKEN. To use the cached copy, set HF_HUB_OFFLINE=1."
            ) from error
        _say_once(f"The Hugging Face Hub cannot be reached. Using {on_hub.name}@{cached.name} from the cache.")
    return Source(str(cached), from_cache=True)


def is_written_as_path(name: str) -> bool:
    """Return whether `name` can only be a path.

    >>> [is_written_as_path(name) for name in ("./mine", "models/new/mine", "org/name")]
    [True, True, False]
    """
    return name.startswith((".", "/", "~")) or "\\" in name or name.count("/") > 1


def _is_folder(backbone: str) -> bool:
    return os.path.isdir(backbone)  # noqa: PTH112 (Path.is_dir raises on some names)


def _cached_folder(name: str, revision: str | None) -> Path | None:
    config = try_to_load_from_cache(name, _CONFIG, revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _absence_mark(cached_folder: Path, name: str) -> Path:
    """Return where the Hub's cache notes that a commit has no such file."""
    return cached_folder.parents[1] / ".no_exist" / cached_folder.name / name


def _ask_for(source: Source, name: str) -> None:
    """Raise an error unless the Hub would give the file."""
    get_hf_file_metadata(hf_hub_url(source.name, name, revision=source.revision), timeout=constants.HF_HUB_ETAG_TIMEOUT)


@cache
def _say_once(message: str) -> None:
    log.warning(message)
