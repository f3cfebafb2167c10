"""Count what compiled blocks would cost on a GPU, with no GPU. docs/gpu-cost.md says how to read the counts."""
