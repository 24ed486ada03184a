"""The commands. Their flags are public; their modules are not."""

import importlib
import sys
from pathlib import Path

__all__: list[str] = []

# Import our packages first: `python -m` searches the current folder, where the user may have `models.py` or `agents/`.
_project_root = str(Path(__file__).parents[1])
sys.path.insert(0, _project_root)
try:
    for _name in ("models", "agents"):
        importlib.import_module(_name)
finally:
    sys.path.remove(_project_root)
