"""Loads Hugging Face data sets, from the Hub or from a folder, and gives their rows."""

import logging
from pathlib import Path
from typing import Any

from lightning_ood.errors import UserError
from lightning_ood.hub_access import hub_answers
from lightning_ood.tables.table import Records

PREFIX = "hf://datasets/"
# To `datasets`, these names mean its built-in loaders, which would read whatever lies in the current folder.
_LOADERS = {"arrow", "csv", "json", "pandas", "parquet", "text", "xml"}
_CHECK_ACCESS = "Check the spelling and the connection, and run `hf auth login` if it is private or gated."

Splits = dict[str, Any]
"""Each split of a data set by name, as a `Dataset` or as the list of its CSV files."""

log = logging.getLogger(__name__)


def load_from_hub(name: str, config: str | None) -> Splits:
    """Load the data set as the Hub has it now. An earlier download is used only if the Hub cannot be reached."""
    import datasets

    if name in _LOADERS:
        raise UserError(f"{PREFIX}{name} lacks its owner. Write {PREFIX}ORG/{name}.")
    path = PREFIX + name if Path(name).is_dir() else name  # The library would prefer the folder.
    try:
        if commit := _latest_commit(name):
            builder = datasets.load_dataset_builder(path, config, revision=commit)
            if builder.name == "cache":  # After any failure, the library turns to an earlier download.
                raise FileNotFoundError("the Hub no longer gives its files")
            return _built(builder)
        splits = dict(datasets.load_dataset(path, config))
    except Exception as error:  # The library passes on the errors of HTTP, Arrow, pandas and YAML as they are.
        raise _failure(PREFIX + name, error, _CHECK_ACCESS) from None
    log.warning("The Hub cannot be reached, so an earlier download of %s is used. It may be out of date.", name)
    return splits


def _latest_commit(name: str) -> str | None:
    """Return None if the Hub cannot be reached. Raise its error if it refuses this user the data set."""
    from huggingface_hub import HfApi

    api, commit = HfApi(), None

    def ask() -> None:
        nonlocal commit
        found = api.dataset_info(name, timeout=30)
        if found.gated:  # Anyone may read its description.
            api.auth_check(name, repo_type="dataset")
        commit = found.sha

    hub_answers(ask)
    return commit


def load_from_folder(folder: Path, config: str | None) -> Splits:
    """Load what `save_to_disk` wrote, or a copy of a data set's repository."""
    import datasets

    saved = any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))
    if saved and config:
        raise UserError(f"{folder} was written by save_to_disk, so it has no configurations. Drop :{config}.")
    try:
        if saved:
            loaded = datasets.load_from_disk(str(folder.resolve()))
            return dict(loaded) if isinstance(loaded, dict) else {"train": loaded}
        builder = datasets.load_dataset_builder(str(folder.resolve()), config)
        return _plain_csv_files(builder) or _built(builder)
    except Exception as error:
        remedy = (
            "Name a file in it, Rasa's `data` folder, a folder written by save_to_disk, a copy of a data set's "
            "repository, or a folder that has a folder of text files for each class."
        )
        raise _failure(str(folder), error, remedy) from None


def _plain_csv_files(builder: Any) -> Splits | None:
    """Return CSV files that we can read ourselves. The library takes `NA` for a missing value, and `007` for 7."""
    files = {str(split): list(map(Path, paths)) for split, paths in builder.config.data_files.items()}
    suffixes = {path.suffix.lower() for paths in files.values() for path in paths}
    if not suffixes <= {".csv", ".tsv"} or builder.info.features or builder.config.column_names:
        return None
    return files


def _built(builder: Any) -> Splits:
    builder.download_and_prepare()
    return dict(builder.as_dataset())


def _failure(name: str, error: Exception, remedy: str) -> UserError:
    from datasets.exceptions import DatasetGenerationError

    # A failure to parse the files is wrapped in an error that says nothing.
    reported = (error.__cause__ or error) if isinstance(error, DatasetGenerationError) else error
    cause = " ".join(" ".join(str(reported).splitlines()[:3]).split())[:400].rstrip(". ") or type(reported).__name__
    if type(error) is ValueError:  # A missing or unknown configuration has no error class of its own.
        return UserError(f"{name}: {cause}. Does it have several configurations? Name one as {name}:CONFIG.")
    kind = "" if name.startswith(PREFIX) else " is a folder, but"
    return UserError(f"{name}{kind} cannot be read as a Hugging Face data set ({cause}). {remedy}")


def records_of(dataset: Any) -> Records:
    features = dataset.features
    # In Arrow form, images and sounds stay the bytes or paths that they are stored as.
    batches = dataset.with_format("arrow").iter(256)
    for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
        yield number, {column: _with_label_names(value, features[column]) for column, value in values.items()}, None


def _with_label_names(value: Any, feature: Any) -> Any:
    """Replace a ClassLabel's number by its name. -1 marks a row whose label is withheld."""
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_with_label_names(item, feature.feature) for item in value]
    if isinstance(value, int) and hasattr(feature, "names") and value < len(feature.names):
        return feature.int2str(value) if value >= 0 else None
    return value
