"""ONNX Runtime reports its use to its makers by default. It reads this setting once, when it is imported."""

import os


def turn_telemetry_off_() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
