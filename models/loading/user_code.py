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

# Our top-level packages have common names. In the user's code, `import models` must find the user's module.
CLASHING_NAMES = ("models", "agents", "experiments")
PROJECT_ROOT = Path(__file__).parents[2]


class UserImports:
    """Inside `active()`, the user's folders are first on `sys.path`, and their modules shadow our packages."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = [folder for folder in folders if folder != PROJECT_ROOT]
        self._shadowed = [name for name in CLASHING_NAMES if any(_has_module(folder, name) for folder in self._folders)]
        self._user_modules: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        project_modules, path = self._pop_shadowed(), list(sys.path)
        sys.modules.update(self._user_modules)
        sys.path[:0] = map(str, self._folders)
        for name in self._shadowed:
            # Python prefers our package to a folder without __init__.py, whatever the path order. So register it here.
            folder = next(folder for folder in self._folders if _has_module(folder, name)) / name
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
            self._user_modules = self._pop_shadowed()
            sys.modules.update(project_modules)
            # The user's folders stay at the end of the path, because a `forward` may import from them later.
            sys.path[:] = path + [str(folder) for folder in self._folders if str(folder) not in path]

    def _pop_shadowed(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in self._shadowed}


def load_function(reference: str) -> Callable[..., Any]:
    """Import the function, and wrap it so that any exception becomes a one-line `LoadError` with its file and line."""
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

    def call_user_code(action: str, call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            with imports.active():
                return call(*arguments, **keywords)
        except (Exception, SystemExit) as error:  # user code can raise anything, or parse our flags and exit
            raise LoadError(f"{action} failed{_error_location(error)}: {_summary(error)}; fix your code") from error

    if where.endswith(".py"):
        module = call_user_code(f"importing your {where}", _import_file, file, packages)
    else:
        module = call_user_code(f"importing your {where}", importlib.import_module, where)
    function = getattr(module, name, None)
    if not callable(function):
        defined = [
            n for n, v in vars(module).items() if callable(v) and getattr(v, "__module__", "") == module.__name__
        ]
        raise LoadError(f"{where} has no function {name}: it defines {', '.join(defined[:8]) or 'none'}")
    return functools.wraps(function, updated=())(functools.partial(call_user_code, f"your {reference}", function))


def _import_file(file: Path, packages: list[Path]) -> ModuleType:
    if packages:  # so that its relative imports work
        return importlib.import_module(".".join([*(package.name for package in reversed(packages)), file.stem]))
    name = f"_amc_user_{file.stem}"  # the bare file name could clash with a library that is already imported
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _has_module(folder: Path, name: str) -> bool:
    return (folder / f"{name}.py").is_file() or any((folder / name).glob("*.py"))


def _error_location(error: BaseException) -> str:
    """` at FILE:LINE` for the innermost frame of the user's code, or else of an installed library."""
    if isinstance(error, SyntaxError):
        return f" at {error.filename}:{error.lineno}"
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__ and "importlib" not in f.filename
    ]
    user_frames = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f" at {user_frames[-1].filename}:{user_frames[-1].lineno}" if user_frames else ""


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
