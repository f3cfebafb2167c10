"""`python -m dqc`, which is also how `torchrun -m dqc` starts it."""

from dqc.cli.main import main

main()
