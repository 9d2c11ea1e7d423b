"""Finds the harness's tasks by name, and refuses those that cannot run, before any of their code does."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval.api.metrics  # It registers the metrics.
import lm_eval.tasks
from lm_eval.api.registry import metric_registry
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from unified_trainer.utils.errors import InputError, check_choice, suggest

_BUILT_IN = Path(lm_eval.tasks.__file__).parent


class _Needed(NamedTuple):
    name: str
    entry: Any
    """What the harness's index has under the name, or None."""
    is_inline: bool
    """True for a group's member with settings of its own, which needs no file."""


def find_tasks(names: Sequence[str], include_path: Path | None, *, trust_code: bool) -> TaskManager:
    """Return a manager that knows these tasks, groups and tags. The user's own come before the built-in."""
    if include_path and not include_path.is_dir():
        raise InputError(f"`--include-path` is {include_path}, which is no folder. Name the tasks' folder.")
    manager = _smallest_manager(names, include_path)
    for name, entry, is_inline in _needed(names, manager.task_index):
        if entry is None and not is_inline:
            close = suggest(name, manager.all_tasks)
            hint = close if close.startswith("Did") else "`lm-eval ls tasks` lists the built-in ones."
            raise InputError(f"There is no task `{name}`. {hint} Your own need `--include-path`.")
        if entry and entry.cfg:
            _check(name, entry, trust_code=trust_code)
    return manager


def _smallest_manager(names: Sequence[str], include_path: Path | None) -> TaskManager:
    """Index as few folders as will do. All the built-in tasks are 14,000 files, which take seconds."""
    own = [include_path] if include_path else []
    manager = TaskManager(include_path=own, include_defaults=False)
    if not (missing := [one.name for one in _needed(names, manager.task_index) if one.entry is None]):
        return manager
    own_names = set(manager.task_index)
    if include_path:
        _refuse_bad_files(include_path, missing)
    folders = [
        folder for folder in _BUILT_IN.iterdir() if any(name.startswith(folder.name) for name in missing)
    ]
    manager = TaskManager(include_path=[*folders, *own], include_defaults=False)
    # A built-in tag, which has no file, may have further tasks in any folder.
    needed = _needed(names, manager.task_index)
    if all(entry and (entry.yaml_path or name in own_names) for name, entry, _ in needed):
        return manager
    return TaskManager(include_path=[_BUILT_IN, *own], include_defaults=False)


def _needed(names: Sequence[Any], index: Mapping[str, Any], above: Sequence[str] = ()) -> Iterator[_Needed]:
    """Yield what each name stands for, and then its members."""
    for name in names:
        if is_inline := isinstance(name, Mapping):
            yield from _needed(_members(name), index, above)
            name = name.get("group") or name.get("task")
        if name in above:
            raise InputError(f"The group `{name}` is among its own tasks. Remove it there.")
        if isinstance(name, str):
            yield _Needed(name, entry := index.get(name), is_inline)
            if entry:
                members = sorted(entry.tags) if entry.cfg is None else _members(entry.cfg)
                yield from _needed(members, index, [*above, name])


def _members(config: Mapping[str, Any]) -> list[Any]:
    return config["task"] if isinstance(config.get("task"), list) else []


def _refuse_bad_files(folder: Path, missing: Sequence[str]) -> None:
    """Refuse a file that names a missing task and cannot be read. The harness passes over it in silence."""
    for file in sorted(file for file in folder.rglob("*.y*ml") if file.is_file()):
        text = file.read_bytes().decode(errors="replace")
        if not any(name == file.stem or name in text for name in missing):
            continue
        try:
            config = load_yaml(file, resolve_func=False)
        except Exception as error:  # Of YAML, or of a file that it includes
            raise InputError(f"{file} cannot be read: {' '.join(str(error).split())}. Correct it.") from None
        if file.suffix != ".yaml" and config.get("group", config.get("task")) in missing:
            raise InputError(f"The harness does not read {file}. Give it the suffix .yaml.")


def _check(name: str, entry: Any, *, trust_code: bool) -> None:
    if entry.cfg.get("unsafe_code") and not trust_code:
        raise InputError(
            f"The task `{name}` is marked as unsafe: it runs code, such as the model's answers. Pass "
            "`--trust-code`, on a machine that has nothing to lose."
        )
    metrics = entry.cfg.get("metric_list")
    if entry.yaml_path.is_relative_to(_BUILT_IN) or entry.cfg.get("process_results"):
        return
    # The harness would look for an unknown metric on the Hub, and run the code that it finds there.
    for item in metrics if isinstance(metrics, list) else ():
        metric = item.get("metric") if isinstance(item, Mapping) and not item.get("hf_evaluate") else None
        if isinstance(metric, str) and "." not in metric:  # A `!function` has a dot.
            check_choice(f"metric in {entry.yaml_path}:", metric, metric_registry)
