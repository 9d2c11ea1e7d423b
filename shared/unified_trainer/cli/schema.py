from unified_trainer.config.json_schema import json_schema


def command() -> None:
    """Print the JSON Schema of a run's config, for editors."""
    print(json_schema(), end="")
