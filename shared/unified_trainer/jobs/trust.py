"""Keeps a run's folder from having its rewards or its objective imported unasked."""

from pathlib import Path

from unified_trainer.config.schema import RunConfig
from unified_trainer.config.stored import CONFIG, is_stored_config, lies_in_a_run
from unified_trainer.utils.errors import InputError, quoted


def check_trusted(config: RunConfig, trust_code: bool) -> None:
    """Refuse a config that was read from a run's folder and names such code. A user's own file is trusted."""
    if trust_code or not (config.objective.code and config._provenance.arguments):
        return
    path = Path(config._provenance.arguments[0])
    if path.is_dir() or (
        path.name == CONFIG and (lies_in_a_run(path) or is_stored_config(path.read_bytes()))
    ):
        raise InputError(
            f"{path} names code, {quoted(config.objective.code)}, and going on would import and run that. If "
            "you made this run, or trust whoever did, pass `--trust-code`."
        )
