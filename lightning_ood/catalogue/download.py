"""Fetch one file, whole and verified or not at all."""

import hashlib
from pathlib import Path

from lightning_ood.catalogue.dataset import Download
from lightning_ood.errors import UserError
from lightning_ood.files import clear_temporaries, replacing

# Seconds to wait for a connection, and then for each further piece of the file.
TIMEOUT = (10.0, 30.0)


def fetch(download: Download, path: Path) -> None:
    """Make `path` hold the file. A copy with the right checksum is kept; any other is replaced."""
    # Checked before taking the lock, so that a filled cache may be read-only.
    if _intact(download, path):
        return

    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            # Another process may have fetched it while this one waited.
            if not _intact(download, path):
                _retrieve(download, path)
    except (OSError, ValueError) as error:
        stale = " The copy that is there now has the wrong checksum." if path.is_file() else ""
        raise UserError(
            f"Could not download {download.url}: {_cause(error)}. "
            f"Try again, or fetch that file yourself and save it as {path}.{stale}"
        ) from error


def _retrieve(download: Download, path: Path) -> None:
    import pooch
    from tqdm import tqdm

    clear_temporaries(path.parent, path.name)  # A killed process may have left part of the file.
    bar = tqdm(desc=path.name, total=download.megabytes * 1e6, unit="B", unit_scale=True, leave=False)
    with bar, replacing(path) as partial:
        pooch.HTTPDownloader(progressbar=bar, chunk_size=65536, timeout=TIMEOUT)(download.url, str(partial), None)
        if not _intact(download, partial):
            raise ValueError("what arrived has the wrong SHA-256 checksum and was discarded")


def _intact(download: Download, path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return download.sha256 in (None, hashlib.file_digest(file, "sha256").hexdigest())
    except OSError:
        return False


def _cause(error: Exception) -> str:
    from requests import exceptions
    from urllib3.exceptions import ReadTimeoutError

    if isinstance(error, exceptions.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    # A time-out in the middle of a body arrives as a ConnectionError.
    if isinstance(error, exceptions.Timeout) or isinstance(error.__context__, ReadTimeoutError):
        return "the server did not answer in time"
    if isinstance(error, exceptions.ChunkedEncodingError):
        return "the connection was cut before the end of the file"
    if isinstance(error, exceptions.SSLError):
        return "no secure connection could be made; check the system's certificates"
    if isinstance(error, exceptions.ConnectionError):
        return "the server could not be reached; check the network and any proxy settings"
    if isinstance(error, OSError) and not isinstance(error, exceptions.RequestException):
        return f"the cache cannot be written ({error.strerror or error}); LIGHTNING_OOD_CACHE moves it"
    return str(error)
