"""Runs the benchmarks, each in its own process, and writes docs/figures.md from their tables."""
