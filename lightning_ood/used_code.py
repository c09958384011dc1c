"""Finds the statements of a user's own modules that a class or a function uses, by reading their source.

A statement is left out only if it merely defines names, and nothing that is used mentions them. The values of
variables are not read, since a cache or a counter would make each run differ.
"""

import ast
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_ANY_NAME = {"globals", "eval", "exec"}  # With these, a statement can use any name of its module.
_LONGEST_NAME = 20  # Circular imports could make a dotted name ever longer.

Names = tuple[str, ...]  # A dotted name. Without any part, it stands for all of a module.


def used_code(objects: Iterable[Any], is_own: Callable[[str], bool]) -> dict[str, list[str]]:
    """Return, by module, the code that these classes and functions use, without its comments and layout."""
    search = _Search(cache(is_own))
    for each in dict.fromkeys(getattr(each, "__func__", each) for each in objects):
        module = getattr(each, "__module__", None)
        if module in sys.modules and search.is_own(module):
            # A lambda, or a class that a function made, is known only by the name that it was assigned to.
            names = [name for name, value in vars(sys.modules[module]).items() if value is each]
            outermost = each.__qualname__.partition(".")[0]
            for name in [*names, outermost] if outermost.isidentifier() else names:
                search.use(module, (name,))
            if not names and not outermost.isidentifier():
                search.use(module, ())
    return search.finish()


def is_installed(package: str) -> bool:
    """Whether a top-level package lies in the standard library or in site-packages, or has no files at all."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    spec = _spec_of(package)
    places = [*(spec.submodule_search_locations or []), *([spec.origin] if spec.has_location else [])] if spec else []
    return all(any(Path(str(place)).is_relative_to(folder) for folder in folders) for place in places)


def _spec_of(module: str) -> ModuleSpec | None:
    """Find a module without running it, or any package above it."""
    if spec := getattr(sys.modules.get(module), "__spec__", None):
        return spec
    if file := getattr(sys.modules.get(module), "__file__", None):  # A script.
        spec = ModuleSpec(module, None, origin=file)
        spec.has_location = True
        return spec
    if parent := module.rpartition(".")[0]:
        folders = above.submodule_search_locations if (above := _spec_of(parent)) else None
        with suppress(KeyError):  # A folder without `__init__.py` needs its parent to have been imported.
            return PathFinder.find_spec(module, list(folders or []))
        return None
    with suppress(ImportError, ValueError):
        return find_spec(module)
    return None


class _Module:
    """A module's top-level statements.

    Attributes:
        defining: For each name, the statements that do nothing but define it.
        acting: The other statements. They may change anything, so they always count.
        imported: For each imported name, the dotted names that it stands for. `*` has the modules imported whole.
    """

    def __init__(self, name: str) -> None:
        spec, self.statements = _spec_of(name), list[ast.stmt]()
        self.package = spec.parent if spec else ""
        with suppress(OSError, SyntaxError, ValueError):  # It is compiled, or its file has gone or is being edited.
            if spec and spec.origin:
                self.statements = ast.parse(decode_source(Path(spec.origin).read_bytes())).body
        self.defining: dict[str, list[ast.stmt]] = defaultdict(list)
        self.acting: list[ast.stmt] = []
        self.imported: dict[str, list[str]] = defaultdict(list)
        for statement in self.statements:
            if isinstance(statement, _IMPORTS):
                continue
            for defined in (names := _defined_by(statement)):
                self.defining[defined].append(statement)
            if not names and not _is_inert(statement):
                self.acting.append(statement)
        for node in (node for statement in self.statements for node in ast.walk(statement)):
            for bound, target in self.imports_of(node):
                self.imported[bound].append(target)

    def imports_of(self, node: ast.AST) -> Iterator[tuple[str, str]]:
        """Yield each name that an import binds, with the dotted name that it stands for."""
        if isinstance(node, ast.Import):
            for each in node.names:
                first = each.name.partition(".")[0]
                yield (each.asname, each.name) if each.asname else (first, first)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # A relative import outside a package.
                origin = resolve_name("." * node.level + (node.module or ""), self.package)
                for each in node.names:
                    yield each.asname or each.name, origin if each.name == "*" else f"{origin}.{each.name}"


def _defined_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, _DEFINITIONS):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        stored = [node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]
        if not any(isinstance(node, ast.Attribute | ast.Subscript) for node in stored):
            return [node.id for node in stored if isinstance(node, ast.Name)]
    return []


def _is_inert(statement: ast.stmt) -> bool:
    """Whether it is a docstring, or runs only when the module is a script."""
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "__name__ == '__main__'" and not statement.orelse
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _mentions(node: ast.AST) -> Iterator[Names]:
    """Yield the dotted names that `node` mentions, each at its full length."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield (node.id, *attributes)
    for child in ast.iter_child_nodes(node):
        yield from _mentions(child)


class _Search:
    """Follows names from statement to statement, through the modules that `is_own` accepts."""

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self.is_own = is_own
        self._modules: dict[str, _Module] = {}
        self._waiting: list[tuple[str, Names]] = []
        self._seen: set[tuple[str, Names]] = set()
        self._statements: set[ast.stmt] = set()
        self._imports: dict[str, set[str]] = defaultdict(set)

    def finish(self) -> dict[str, list[str]]:
        """Follow every name, and return the imports and statements that were reached, by module."""
        while self._waiting:
            self._follow(*self._waiting.pop())
        code = {}
        for name, own in sorted(self._modules.items()):
            statements = [ast.unparse(each) for each in own.statements if each in self._statements]
            if lines := sorted(self._imports[name]) + statements:
                code[name] = lines
        return code

    def use(self, module: str, names: Names) -> None:
        """Count all that a dotted name of `module` stands for."""
        if (module, names) not in self._seen and len(names) <= _LONGEST_NAME:
            self._seen.add((module, names))
            self._waiting.append((module, names))

    def _follow(self, module: str, names: Names) -> None:
        own = self._open(module)
        if not names or names[0] in _ANY_NAME:
            for name in {*own.defining, *own.imported} - _ANY_NAME:
                self.use(module, (name,))
            return
        name, *rest = names
        for statement in own.defining.get(name, ()):
            self._count(module, statement)
        for target in own.imported.get(name, ()):
            self._imports[module].add(f"{name} = {target}")
            self._use_imported((*target.split("."), *rest))
        for whole in own.imported.get("*", ()):
            self._imports[module].add(f"* = {whole}")
            self._use_imported((*whole.split("."), *names))

    def _use_imported(self, names: Names) -> None:
        """Follow a full dotted name, whose first parts are a module's."""
        module, *rest = names
        if not self.is_own(module):
            return
        while rest and _spec_of(f"{module}.{rest[0]}"):
            self.use(module, tuple(rest))  # The package may give a submodule's name to something else.
            module = f"{module}.{rest.pop(0)}"
        self.use(module, tuple(rest))

    def _open(self, module: str) -> _Module:
        """Read a module, and count what importing it does besides defining names."""
        if module not in self._modules:
            own = self._modules[module] = _Module(module)
            for statement in own.statements:
                if statement in own.acting or self._has_own_decorator(own, statement):
                    self._count(module, statement)
                for imported in _modules_named(own, statement):
                    if self.is_own(imported):
                        self.use(imported, ("__name__",))  # It opens the module, and uses nothing of it.
        return self._modules[module]

    def _has_own_decorator(self, own: _Module, statement: ast.stmt) -> bool:
        """A decorator of the user's may put the definition into a table, from which other code takes it."""
        decorators = statement.decorator_list if isinstance(statement, _DEFINITIONS) else []
        names = {mention[0] for each in decorators for mention in _mentions(getattr(each, "func", each))}
        return any(name in own.defining or any(map(self.is_own, own.imported.get(name, ()))) for name in names)

    def _count(self, module: str, statement: ast.stmt) -> None:
        if statement not in self._statements:
            self._statements.add(statement)
            for names in _mentions(statement):
                self.use(module, names)


def _modules_named(own: _Module, statement: ast.stmt) -> list[str]:
    """Return the dotted names that an import may load as modules."""
    if isinstance(statement, ast.Import):
        return [each.name for each in statement.names]
    return [name for _, target in own.imports_of(statement) for name in (target.rpartition(".")[0], target) if name]
