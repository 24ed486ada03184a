"""Loading a function from the user's `FILE.py:FUNCTION` or `package.module:FUNCTION`."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from models.errors import LoadError

# Users have modules with these names too, and their code must find theirs.
SHARED_NAMES = ("models", "agents", "experiments")
OUR_ROOT = Path(__file__).parents[2]


class UserImports:
    """While in force, `import` sees the user's folders, and their modules in place of ours of the same name."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = [folder for folder in folders if folder != OUR_ROOT]
        self._shadowed = [name for name in SHARED_NAMES if any(_holds(folder, name) for folder in self._folders)]
        self._theirs: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        ours, path = self._take_shadowed(), list(sys.path)
        sys.modules.update(self._theirs)
        sys.path[:0] = map(str, self._folders)
        for name in self._shadowed:
            # A folder with no __init__.py would lose to our package wherever that is on the path.
            folder = next(folder for folder in self._folders if _holds(folder, name)) / name
            if (
                name not in sys.modules
                and not (folder / "__init__.py").exists()
                and not folder.with_suffix(".py").exists()
            ):
                sys.modules[name] = ModuleType(name)
                sys.modules[name].__path__ = [str(folder)]
        try:
            yield
        finally:
            self._theirs = self._take_shadowed()
            sys.modules.update(ours)
            # Their folders stay, last, for imports that a forward makes later.
            sys.path[:] = path + [str(folder) for folder in self._folders if str(folder) not in path]

    def _take_shadowed(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in self._shadowed}


def load_function(reference: str) -> Callable[..., Any]:
    """The function, wrapped so that whatever it raises is shown in one line, as the user's own error."""
    where, _, name = reference.rpartition(":")
    if not where or not name.isidentifier():
        raise LoadError(f"cannot read {reference!r}: give FILE.py:FUNCTION or package.module:FUNCTION")
    folders = [Path.cwd()]
    if where.endswith(".py"):
        file = Path(where).resolve()
        if not file.is_file():
            raise LoadError(f"{where} does not exist: give the path of the file that defines {name}")
        packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), file.parents))
        folders = [*(package.parent for package in packages[-1:]), file.parent, *folders]
    imports = UserImports(folders)

    def as_theirs(action: str, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            with imports.in_force():
                return call(*arguments, **keywords)
        except (Exception, SystemExit) as error:  # their code can raise anything, or parse our flags and exit
            raise LoadError(f"{action} failed{_their_line(error)}: {_summary(error)}; fix it there") from error

    if where.endswith(".py"):
        module = as_theirs(f"importing your {where}", _import_file, file, packages)
    else:
        module = as_theirs(f"importing your {where}", importlib.import_module, where)
    function = getattr(module, name, None)
    if not callable(function):
        defined = [
            n for n, v in vars(module).items() if callable(v) and getattr(v, "__module__", "") == module.__name__
        ]
        raise LoadError(f"{where} has no function {name}: it defines {', '.join(defined[:8]) or 'none'}")
    return functools.wraps(function, updated=())(functools.partial(as_theirs, f"your {reference}", function))


def _import_file(file: Path, packages: list[Path]) -> ModuleType:
    if packages:  # so that its relative imports work
        return importlib.import_module(".".join([*(package.name for package in reversed(packages)), file.stem]))
    name = f"_amc_user_{file.stem}"  # its own name could be that of a library which is already loaded
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _holds(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py"))


def _their_line(error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f" at {error.filename}:{error.lineno}"
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__ and "importlib" not in f.filename
    ]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
