"""The code that a user names as FILE.py:NAME or MODULE:NAME. No other code of theirs is ever run."""

import ast
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from portamento.errors import PortamentoError, some
from portamento.sources.tracebacks import is_installed

_NEVER_HIDDEN = {"portamento", "__main__"}


@dataclass(frozen=True)
class ClassName:
    home: str
    """A file or a module, as it was typed."""
    name: str

    def __str__(self) -> str:
        return f"{self.home}:{self.name}"

    @property
    def file(self) -> Path | None:
        return Path(self.home).expanduser().resolve() if self.home.endswith(".py") else None


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def class_named(given: Any) -> ClassName | None:
    """None for any other way to name a model. A path that exists comes first."""
    if not isinstance(given, (str, os.PathLike)):
        return None
    text = os.fspath(given)
    path = Path(text).expanduser()
    if text.endswith(".py") and path.is_file():
        raise PortamentoError(f"{text} is Python code, and no class in it was named", *_how_to_name(text))
    home, _, name = text.rpartition(":")
    if os.path.lexists(path) or not (home.endswith(".py") or _is_dotted(home)):
        return None
    if not home.endswith(".py"):
        return ClassName(home, name) if _is_dotted(name) else None
    if not Path(home).expanduser().is_file():
        raise PortamentoError(f"{home} does not exist", "Check the path before the colon.")
    if not _is_dotted(name):
        raise PortamentoError(f"{text} doesn't end in the name of a class or a function", *_how_to_name(home))
    return ClassName(home, name)


def _parsed(file: Path) -> ast.Module:
    """Empty for a file with a syntax error, which importing it will show."""
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _how_to_name(file: str) -> tuple[str, str]:
    body = _parsed(Path(file).expanduser()).body
    names = [node.name for node in body if isinstance(node, (ast.ClassDef, ast.FunctionDef))]
    advice = f"Write {file}:NAME, for a class or a function that takes no arguments."
    return advice, f"It defines {some(names, 12)}." if names else ""


def _packages_around(file: Path) -> list[str]:
    """Outermost first. A folder counts if it has an __init__.py, or if a relative import reaches it."""
    reach = max((node.level for node in ast.walk(_parsed(file)) if isinstance(node, ast.ImportFrom)), default=0)
    packages: list[str] = []
    for folder in file.parents:
        needed = len(packages) < reach or (folder / "__init__.py").is_file()
        if not needed or not folder.name or "." in folder.name:
            break
        packages.insert(0, folder.name)
    return packages


def _folder_of(module: Any) -> Path | None:
    """The entry of sys.path in which a top-level module was found."""
    spec = getattr(module, "__spec__", None)
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None)
    return Path(place).parent.resolve() if place else None


def _top(name: str) -> str:
    return name.partition(".")[0]


class UserCode:
    """A named file or module with the imports that it has as a script, kept apart from any other's.

    A reference and its port may each have a `layers.py`. If they shared one, a wrong port would pass.
    """

    def __init__(self, named: ClassName) -> None:
        self.named = named
        self._cwd = Path.cwd()
        self._file = named.file
        self._packages = _packages_around(self._file) if self._file else []
        self._folders = [self._cwd]
        self._path = [str(self._cwd), *sys.path]
        if self._file:
            own = list(dict.fromkeys([self._file.parents[len(self._packages)], self._file.parent]))
            self._folders = [*own, self._cwd]
            self._path = [*map(str, own), *sys.path, str(self._cwd)]
        self._modules: dict[str, ModuleType] = {}
        self._shadowed = self._taken_names()
        self._depth = 0

    def _taken_names(self) -> set[str]:
        """Its neighbours' names, under which the calling program has imported something else of its own."""
        homes = {entry.removesuffix(".py"): folder for folder in self._folders[::-1] for entry in os.listdir(folder)}
        found = {name: _folder_of(sys.modules[name]) for name in homes.keys() & sys.modules.keys() - _NEVER_HIDDEN}
        return {name for name, folder in found.items() if folder and folder != homes[name] and not is_installed(folder)}

    @property
    def files(self) -> list[Path]:
        """The user's own, of those that have been imported."""
        return [Path(file) for module in self._modules.values() if (file := vars(module).get("__file__"))]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around any call of its code, which may import a neighbour, or parse arguments that are ours."""
        if self._depth:
            yield
            return
        taken = self._shadowed | set(map(_top, self._modules))
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in taken}
        before, outside = set(sys.modules), (sys.path, sys.argv, sys.dont_write_bytecode)
        sys.modules.update(self._modules)
        # Cached bytecode would hide an edit of the same size that is made within a second.
        sys.path, sys.argv, sys.dont_write_bytecode = self._path, [self.named.home], True
        self._depth += 1
        try:
            with chdir(self._cwd):
                try:
                    yield
                finally:
                    self._cwd = Path.cwd()
                    self._take_back(sys.modules.keys() - before, outside[0])
        finally:
            self._depth -= 1
            self._path = sys.path
            sys.path, sys.argv, sys.dont_write_bytecode = outside
            sys.modules.update(hidden)

    def _take_back(self, imported: set[str], outer_path: list[str]) -> None:
        added = {Path(entry).resolve() for entry in sys.path if entry not in outer_path}
        folders = {folder for folder in added.union(self._folders) if not is_installed(folder)}
        own = {name for name in imported if "." not in name and _folder_of(sys.modules[name]) in folders}
        own.update(self._modules)
        self._modules |= {name: sys.modules.pop(name) for name in imported if _top(name) in own}

    def stay(self) -> None:
        """For a model that the caller keeps, and may pickle or run."""
        for name, module in self._modules.items():
            if sys.modules.get(_top(name)) in (None, self._modules.get(_top(name))):
                sys.modules[name] = module
        sys.path += [str(folder) for folder in self._folders if str(folder) not in sys.path]

    def imported(self) -> ModuleType:
        """Call it while `running`."""
        importlib.invalidate_caches()
        if self._file is None:
            return importlib.import_module(self.named.home)
        stem = self._file.stem
        if self._packages and "." not in stem:
            top = self._top_package(self._file.parents[len(self._packages) - 1])
            return importlib.import_module(".".join([top, *self._packages[1:], stem]).removesuffix(".__init__"))
        return self._executed(stem, self._file)

    def _top_package(self, folder: Path) -> str:
        """Its name for importing. That is another where the folder's own leads elsewhere, as `code` or `flax` does."""
        spec = importlib.util.find_spec(folder.name)
        if spec and folder in (Path(place).resolve() for place in spec.submodule_search_locations or ()):
            return folder.name
        return self._executed(f"{folder.name}_", folder / "__init__.py").__name__

    def _executed(self, name: str, file: Path) -> ModuleType:
        # Under its own name a neighbour can import it too, but it must not take the place of another module.
        name = re.sub(r"\W", "_", name)
        while name in sys.modules or name in sys.stdlib_module_names:
            name += "_"
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        module = sys.modules[name] = self._modules[name] = importlib.util.module_from_spec(spec)
        if file.exists():  # a package needs no __init__.py
            exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        return module
