"""Loading networks, checkpoints and data sets. Only `load_example` is public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.examples import load_example

__all__ = ["load_example"]


def __getattr__(name: str) -> Any:
    """Imports on first use, because `--help` must not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'models' has no attribute {name!r}")
    from models.examples import load_example

    return load_example
