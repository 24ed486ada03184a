"""The names of a run's files, and how its JSON is laid out. docs/files.md describes each."""

import json
from collections.abc import Mapping
from typing import Any

CONFIG = "config.json"
EPISODES = "episodes.jsonl"
BEST = "best.json"
DISTILLATION = "distillation-{plan}.safetensors"
REPORT = "report.html"
CURVE = "sweep.json"


def to_json(content: Mapping[str, Any]) -> str:
    """JSON with a line for each top-level key and each record in a list. `indent` would give each channel a line."""

    def dump(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n    " + ",\n    ".join(map(dump, value)) + "\n  ]"
        return json.dumps(value, default=lambda number: number.item())

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {dump(value)}" for key, value in content.items()) + "\n}\n"
