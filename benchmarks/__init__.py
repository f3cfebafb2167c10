"""Run each from the repository's top: `python -m benchmarks.<name> --help`. `figures` writes docs/figures.md."""
