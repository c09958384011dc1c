"""How stored files name classes and their settings, so that two runs can be compared and a class found again."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from lightning_ood.errors import UserError, unknown
from lightning_ood.files import digest

_PINNED_BY_VERSION = {"lightning_ood", "builtins", "abc", "typing", "torch", "pytorch_lightning", "lightning_fabric"}


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in _PINNED_BY_VERSION


def _source(cls: type) -> str:
    try:
        return inspect.getsource(cls)
    except (OSError, TypeError):  # Typed at a prompt, or compiled.
        return cls.__qualname__


def describe_class(cls: type) -> dict[str, Any]:
    """Describe one of our classes by its bare name, and a user's by its import path and a hash of its source."""
    if not _is_users(cls):
        return {"class_path": cls.__name__}
    sources = [_source(parent) for parent in cls.__mro__ if _is_users(parent)]
    return {"class_path": f"{cls.__module__}.{cls.__qualname__}", "source": digest(sources)}


def find_class(path: object, package: ModuleType, base: type) -> Any:
    """Return the subclass of `base` at a user's import path, or the class of that bare name in our `package`."""
    module, _, name = str(path).rpartition(".")
    if not module and name not in package.__all__:
        raise unknown(f"{base.__name__.lower()} class", name, package.__all__)
    try:
        cls = getattr(import_module(module) if module else package, name)
    except (ImportError, AttributeError, TypeError) as error:
        raise UserError(
            f"Cannot import {path}: {error}. The class must be at the top level of a module that is installed or in "
            "the current folder."
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, base)) or inspect.isabstract(cls):
        methods = ", ".join(f"`{method}`" for method in sorted(getattr(base, "__abstractmethods__", [])))
        raise UserError(f"{path} must be a subclass of {package.__name__}.{base.__name__} that defines {methods}.")
    return cls


def is_plain(value: object) -> bool:
    """Whether `value` can be written as JSON."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
    return value is None or isinstance(value, bool | int | float | str)


def _setting(value: Any, depth: int) -> Any:
    """Return `value` as plain data, or None if it has no useful description."""
    if is_plain(value):
        return value
    if hasattr(value, "tolist"):  # A tensor or an array, such as class weights.
        return digest(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _setting(item, depth) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_setting(item, depth) for item in value]
    return describe(value, depth - 1) if depth and hasattr(value, "__dict__") else None


def describe(instance: object, depth: int = 3) -> dict[str, Any]:
    """Describe the class of `instance` and what it holds, down to `depth` levels of objects within objects."""
    # A torch module's mode is no setting, and its parameters start from the seed.
    held = {
        key: _setting(value, depth) for key, value in vars(instance).items() if key not in ("training", "_parameters")
    }
    settings = {key: value for key, value in held.items() if value or not key.startswith("_")}
    return describe_class(type(instance)) | {"settings": settings}
