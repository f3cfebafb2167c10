"""Measurements behind docs/performance.md. Run each from the repository's top: `python -m benchmarks.<name>`."""
