"""Runs tasks of lm-evaluation-harness, as `HarnessPlugin` describes."""

import logging
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import datasets
import numpy as np
from lm_eval import evaluator
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from pydantic_core import to_jsonable_python

from unified_trainer.dataflow import global_rng
from unified_trainer.engine.decoder import NewDecoder
from unified_trainer.evaluation.harness import HarnessOptions, HarnessResult
from unified_trainer.generation.prompts import Prompter
from unified_trainer.utils.console import count_progress
from unified_trainer.utils.errors import InputError, prefix_errors, quoted
from unified_trainer_hf.harness.catalogue import find_tasks
from unified_trainer_hf.harness.model import HarnessModel, generation_settings
from unified_trainer_hf.harness.transcript import Transcript

log = logging.getLogger("unified_trainer.harness")

_RESAMPLES = 1000
"""The bootstrap's resamples for a metric that is no mean. They give its standard error to about 2%."""


def run_tasks(prompter: Prompter, new_decoder: NewDecoder, options: HarnessOptions) -> HarnessResult:
    if not options.tasks:
        raise InputError("`--tasks` is empty. Name some, as in `--tasks arc_easy,hellaswag`.")
    transcript, names = Transcript(), quoted(options.tasks)

    @contextmanager
    def working() -> Iterator[Callable[[int, int], None]]:
        with transcript.paused(), count_progress("requests", shown=options.progress) as advance:
            yield advance

    with _as_the_harness_runs():
        log.info("Loading %s.", names)
        fix = "Check the task's file, and that its data is here or the Hub can be reached."
        with transcript.recording(f"{names} cannot be loaded", fix):
            manager = find_tasks(options.tasks, options.include_path, trust_code=options.trust_code)
            loaded = manager.load(list(dict.fromkeys(options.tasks)))
        for name, task in loaded["tasks"].items():
            _prepare(name, task, options.num_fewshot, prompter.context)
        fix = "Check the task's file, and that its data has enough records for the examples."
        with transcript.recording(f"The harness failed on {names}", fix):
            # `simple_evaluate` would also import torch, and start git and pip, to describe the machine.
            results: Any = evaluator.evaluate(
                lm=HarnessModel(prompter, new_decoder, options.batch_size, working),
                task_dict=loaded,
                limit=options.limit,
                bootstrap_iters=_RESAMPLES,
                log_samples=True,
                system_instruction=prompter.system if prompter.turns else None,
                apply_chat_template=prompter.turns is not None,
                fewshot_as_multiturn=True,
                confirm_run_unsafe_code=options.trust_code,
            )
    samples = results["samples"].items() if options.keeps_predictions else ()
    return HarnessResult(
        {name: _scores(row) for name, row in results["results"].items()},
        [_plain(_prediction(name, sample)) for name, of_task in samples for sample in of_task],
    )


@contextmanager
def _as_the_harness_runs() -> Iterator[None]:
    """Give the global generators the harness's own seeds, and keep it from forking and from going online."""
    with (
        global_rng.preserved(),
        patch.dict(os.environ, DISABLE_MULTIPROC="1"),  # A fork can hang once a framework has threads.
        patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # It reports even a local file.
    ):
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        yield


def _prepare(name: str, task: Any, num_fewshot: int | None, context: int | None) -> None:
    """Set a task's examples as the harness's command does, and check how it samples."""
    own = task.get_config("num_fewshot")
    if num_fewshot and own == 0:
        log.warning("`%s` sets `num_fewshot: 0`, so the harness gives it no examples.", name)
    task.set_config("num_fewshot", (own or 0) if num_fewshot is None or own == 0 else num_fewshot)
    task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    if task.get_config("output_type") == "generate_until":
        with prefix_errors(f"The task `{name}`"):
            generation_settings(task.get_config("generation_kwargs") or {}, context)


def _scores(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the harness's results without the name of the default filter: `acc` for `acc,none`."""
    scores = {name.removesuffix(",none"): _plain(value) for name, value in row.items() if "," in name}
    scores = {name: None if value == "N/A" else value for name, value in scores.items()}
    return scores | {"count": row.get("sample_len")}


def _plain(value: Any) -> Any:
    """Return a value in JSON's types. A task's own code may give arrays, or any other object."""
    return to_jsonable_python(
        value, fallback=lambda one: one.tolist() if hasattr(one, "tolist") else str(one)
    )


def _prediction(task: str, sample: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "task": task,
        "index": sample["doc_id"],
        "filter": sample["filter"],
        "requests": sample["arguments"],
        "reference": sample["target"],
        "responses": sample["resps"],
        "prediction": sample["filtered_resps"],
        "scores": {name: sample[name] for name in sample["metrics"]},
    }
