"""The commands. Their flags are public; their modules are not."""

import importlib
import sys
from pathlib import Path

__all__: list[str] = []

# `python -m` searches the current folder first, where the user may have a `models.py` or an `agents/` of their own.
_ours = str(Path(__file__).parents[1])
sys.path.insert(0, _ours)
try:
    for _name in ("models", "agents"):
        importlib.import_module(_name)
finally:
    sys.path.remove(_ours)
