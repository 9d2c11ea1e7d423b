from unified_trainer.config.json_schema import json_schema
from unified_trainer.utils.terminal import show


def command() -> None:
    """Print the JSON Schema of a run's config, for editors."""
    show(json_schema(), end="")
