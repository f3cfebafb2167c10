"""The `dqc` command: parsing and printing only. torch loads after the arguments are read."""
