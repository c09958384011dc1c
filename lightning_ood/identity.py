"""How stored files name classes and their settings, so that two runs can be compared and a class found again."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from lightning_ood.errors import UserError, unknown
from lightning_ood.files import digest
from lightning_ood.used_code import is_installed, used_code

_PINNED_BY_VERSION = {"lightning_ood", "builtins", "abc", "typing", "torch", "pytorch_lightning", "lightning_fabric"}


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_users(cls: type) -> bool:
    return _package(cls) not in _PINNED_BY_VERSION


def _source(cls: type) -> str:
    try:
        return inspect.getsource(cls)
    except (OSError, TypeError):  # Typed at a prompt, or compiled.
        return cls.__qualname__


def _held(value: object) -> Iterator[Any]:
    """Yield the functions and classes in `value`, and the class of each other object."""
    if isinstance(value, partial):
        yield from _held([value.func, value.args, value.keywords])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _held(item)
    else:
        yield value if inspect.isroutine(value) or isinstance(value, type) else type(value)


def code_digest(cls: type, attributes: Mapping[str, Any] | None = None) -> dict[str, str]:
    """Return `code`, a hash of all the user's code that `cls` and an instance's `attributes` use, if there is any."""
    if not _is_users(cls):
        return {}
    extends_ours = any(_package(parent) == "lightning_ood" for parent in cls.__mro__)

    def is_own(module: str) -> bool:
        """A package that extends our classes is the user's own, even if it is installed."""
        package = module.partition(".")[0]
        if package in _PINNED_BY_VERSION:
            return False
        return (extends_ours and package == _package(cls)) or not is_installed(package)

    held = list(_held(attributes or {}))
    functions = [getattr(each, "__name__", "") for each in held if inspect.isroutine(each)]  # A library's count too.
    code = used_code([*cls.__mro__, *held], is_own)
    return {"code": digest([code, functions])} if code else {}


def as_recorded(described: Any, stored: Any) -> Any:
    """Return `described` without each hash of `code` that `stored` lacks, as an earlier release recorded none."""
    if isinstance(described, Mapping) and isinstance(stored, Mapping):
        kept = [key for key in described if key != "code" or key in stored]
        return {key: as_recorded(described[key], stored.get(key)) for key in kept}
    if isinstance(described, list) and isinstance(stored, list) and len(described) == len(stored):
        return list(map(as_recorded, described, stored))
    return described


def describe_class(cls: type, attributes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Describe one of our classes by its bare name, and a user's by its import path and hashes of its code.

    `source` is a hash of the class itself, and `code` of all that it uses.
    """
    if not _is_users(cls):
        return {"class_path": cls.__name__}
    sources = [_source(parent) for parent in cls.__mro__ if _is_users(parent)]
    path = f"{cls.__module__}.{cls.__qualname__}"
    return {"class_path": path, "source": digest(sources), **code_digest(cls, attributes)}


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
    return describe_class(type(instance), vars(instance)) | {"settings": settings}
