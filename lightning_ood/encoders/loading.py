"""What a user sees while a Hugging Face model loads, and when that fails."""

import errno
import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants
from safetensors import SafetensorError
from transformers.utils import logging

from lightning_ood.encoders.source import Source, as_backbone, find_model, is_written_as_path
from lightning_ood.errors import UserError

_DAMAGE = (SafetensorError, json.JSONDecodeError, UnicodeDecodeError, pickle.UnpicklingError, EOFError)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bars for reading and writing weights, and its report that a head is new."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


@contextmanager
def loading(backbone: str | os.PathLike[str]) -> Iterator[Source]:
    """Yield where the model is, and explain any failure to find it or to load it within the block."""
    backbone = as_backbone(backbone)
    try:
        with quietly():
            yield find_model(backbone)
    except UserError:
        raise
    except Exception as error:  # A damaged file shows as any of many unrelated exceptions.
        if not (remedy := _remedy(backbone, error)):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        if _is_missing_folder(backbone):
            cause = (
                "there is no such folder."
                if Path(backbone).is_absolute()
                else f"there is no such folder in {Path.cwd()}."
            )
        raise UserError(f"Cannot load the model {backbone!r}: {cause}\n{remedy}") from error


def _is_missing_folder(backbone: str) -> bool:
    """Return whether `backbone` is no folder, although it is written like a path and not like a name on the Hub."""
    name = backbone.partition("@")[0]
    like_a_path = is_written_as_path(name) or os.path.lexists(name.partition("/")[0])
    return like_a_path and not os.path.exists(backbone)  # noqa: PTH110


def _remedy(backbone: str, error: BaseException) -> str | None:
    """Return what to do about a failure to load, or None if the user can do nothing."""
    cache = constants.HF_HUB_CACHE
    causes, is_folder = [error], os.path.isdir(backbone)  # noqa: PTH112
    while (earlier := causes[-1].__cause__ or causes[-1].__context__) and earlier not in causes:
        causes.append(earlier)
    codes = {cause.errno for cause in causes if isinstance(cause, OSError)}
    # Torch and tokenizers have no types of their own for a file that is cut short.
    is_damaged = type(error) is Exception or "PytorchStreamReader" in str(error) or errno.EINVAL in codes
    if _is_missing_folder(backbone):
        return "Check the path. It must be a folder written by save_pretrained()."
    if codes & {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT}:
        if is_folder:
            return "Check the permissions of its files."
        return f"The model cache {cache} is read-only or full. Set HF_HOME to a folder that can be written to."
    if is_damaged or any(isinstance(cause, _DAMAGE) for cause in causes):
        again = "Copy or save the folder again" if is_folder else f"Delete the model from {cache}, and retry"
        return f"One of its files is damaged or cut short. {again}."
    if not isinstance(error, OSError | ValueError):
        return None
    if is_folder:
        return "The folder must hold a model and its tokenizer, as save_pretrained() writes them."
    return (
        "Give a name on huggingface.co, such as FacebookAI/roberta-base, or a folder written by save_pretrained(). "
        "A name needs the network the first time, and a private model needs HF_TOKEN."
    )
