"""The measurements behind docs/benchmarks.md, and their shared helpers. `experiments/jobs/benchmark.py` runs them."""
