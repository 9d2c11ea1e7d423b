"""The entry point of `python -m unified_trainer`."""

from unified_trainer.cli import main

main()
