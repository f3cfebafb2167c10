"""Models on disk: finding them, reading them a piece at a time, and writing dqc's checkpoints."""
