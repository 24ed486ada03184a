"""Public names that are imported on first use. PyTorch takes seconds to import, and `--help` must not wait for it."""

import importlib
from collections.abc import Callable
from typing import Any


def on_first_use(package: dict[str, Any], **modules: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for a package, given its `globals()`. `modules` maps each name to its submodule."""

    def get(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        package[name] = getattr(importlib.import_module(f"{package['__name__']}.{modules[name]}"), name)
        return package[name]

    return get, lambda: sorted({*package, *modules})
