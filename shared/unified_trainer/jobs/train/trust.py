"""Keeps the code that a run's folder names from being imported unasked. The folder may be a stranger's."""

from collections.abc import Sequence
from pathlib import Path

from unified_trainer.config.schema import RunConfig
from unified_trainer.config.stored import CONFIG, is_stored_config, lies_in_a_run
from unified_trainer.models import AnyModelConfig
from unified_trainer.utils.errors import InputError, quoted


def check_trusted(config: RunConfig, trust_code: bool) -> None:
    """Refuse a config that was read from a run's folder and names code. A user's own file is trusted.

    So is the model in a run's `config.yaml`, if the user names that file and not the folder.
    """
    if trust_code or not config._provenance.arguments:
        return
    name, *overrides = config._provenance.arguments
    path = Path(name)
    code = [*config.objective.code, *(task.metric for task in config.evaluation.tasks if task.names_code)]
    if path.is_dir():
        code += _code_of_the_model(config.model, overrides)
    if code and (path.is_dir() or _is_config_of_a_run(path)):
        raise InputError(
            f"{path} names code, {quoted(code)}, and going on would import and run that. If you made this "
            "run, or trust whoever did, pass `--trust-code`."
        )


def _code_of_the_model(model: AnyModelConfig, overrides: Sequence[str]) -> list[str]:
    if model.type == "custom":
        return [getattr(model.custom, backend).model for backend in model.custom.backends]
    is_permitted_again = any(override.startswith("model.trust_code=") for override in overrides)
    return ["model.trust_code"] if getattr(model, "trust_code", False) and not is_permitted_again else []


def _is_config_of_a_run(file: Path) -> bool:
    return file.name == CONFIG and (lies_in_a_run(file) or is_stored_config(file.read_bytes()))
