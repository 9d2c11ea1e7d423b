"""The methods of the MLX and torch trainers."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from unified_trainer.dataflow.profiles import UNSET, Dataflow, flatten_options, make_splits
from unified_trainer.dataflow.source import BatchSource
from unified_trainer.evaluation.losses import with_eval_prefix
from unified_trainer.fit.feed import FitFeed
from unified_trainer.fit.hooks import EVENTS, Hooks
from unified_trainer.fit.learner import Learner
from unified_trainer.fit.locations import FitFolder, build_manager, find_source
from unified_trainer.fit.monitor import Monitor, perplexity
from unified_trainer.fit.options import ArtifactPolicy, check_options, split_options
from unified_trainer.fit.report import Report, check_bundle_path, keep_bundle_aside, make_bundle, write_bundle
from unified_trainer.fit.run import FitRun
from unified_trainer.fit.saving import check_storable, options_to_continue
from unified_trainer.fit.stepping import FitEngine, validation_metrics
from unified_trainer.loggers.tables import Record
from unified_trainer.schema.types import StrictPath, as_user_path
from unified_trainer.utils.errors import DataflowError, InputError, check_choice

Function = Callable[..., Any]
Options = Mapping[str, Any]

_TASKS = {
    "classification": {"collate": "xy"},
    "regression": {"collate": "xy"},
    "language_modeling": {"collate": "xy", "monitor": "perplexity"},
}


def _decorator(event: str) -> Function:
    def register(self: "Fitter", fn: Function | None = None, **options: Any) -> Function:
        def decorate(fn: Function) -> Function:
            self._hooks.add(event, fn, **options)
            return fn

        return decorate if fn is None else decorate(fn)

    register.__doc__ = f"A decorator for `on({event!r}, ...)`, bare or with its options."
    return register


class Fitter(Dataflow):
    """The base of the MLX and torch trainers. Its setters return the trainer.

    A call's options win over a preset's or a task's, and those over the defaults.
    """

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self._learner = learner
        self._hooks = Hooks()
        self._policy = ArtifactPolicy()
        self._defaults: dict[str, Any] = {}
        self._presets: dict[str, dict[str, Any]] = {}
        self._tasks: dict[str, dict[str, Any]] = dict(_TASKS)
        self._metrics: dict[str, Function] = {"perplexity": perplexity}
        self._packs: dict[str, Any] = {}
        self._last: tuple[Report, dict[str, Any] | None] | None = None
        self._last_options: dict[str, Any] = {}
        self._is_fitting = False
        self._data: BatchSource | None = None
        """The data in which the latest `fit` has stopped."""

    @property
    def model(self) -> Any:
        return self._learner.model

    @property
    def optimizer(self) -> Any:
        return self._learner.optimizer

    @property
    def loss_fn(self) -> Function:
        return self._learner.loss.function

    def fit(self, data: Any, **options: Any) -> list[float]:
        """Train on a re-iterable of batches, or on a function of the epoch, and return each batch's loss."""
        return self._fit(data, options, {})[0]

    def fit_report(self, data: Any, **options: Any) -> Report:
        """Train as `fit` does, and return a report that is strict JSON."""
        return self._fit(data, options, {})[1]

    def _fit(self, data: Any, arguments: Options, preset: Options) -> tuple[list[float], Report]:
        learner = self._learner
        given = {**self._defaults, **preset, **check_options(arguments)}
        options, flow = split_options(given)
        policy = self._policy.for_call(given)
        splits = make_splits(self, flow, learner.loss, self)
        if policy.bundles:
            check_bundle_path(policy.bundle_path)
        folder = None if options.output_dir is None else FitFolder(as_user_path(Path(options.output_dir)))
        checkpoints = build_manager(options, policy, folder)
        resume_from = given.get("resume_from", policy.resume)
        source = find_source(resume_from, checkpoints, self, required="resume_from" in given)
        if source:
            options = options_to_continue(options, source)
        monitor = Monitor(options, self._metrics, source)
        learner.prepare(options.precision or "fp32")
        learner.check_monitor(monitor.no_best_yet().greater_is_better)
        if checkpoints:
            check_storable(learner, options.metadata)
        engine = FitEngine(learner, self._hooks)
        feed = FitFeed(engine, options, source, data, splits, self._data)
        run = FitRun(engine, feed, options, policy, monitor, folder, checkpoints, source)

        self._data, self._last_options = None, given
        self._is_fitting = True
        try:
            report = run.run()
        finally:
            self._is_fitting = False
            if policy.bundles and not source and run.has_begun:
                keep_bundle_aside(policy.bundle_path, checkpoints.store.moved if checkpoints else {})
        self._data = feed.train if feed.train.taken else None
        self._last = report, run.latest
        if policy.bundles:
            report["run_bundle_path"] = self.save_run_bundle(policy.bundle_path, config=policy.bundle_config)
        summary = {key: report[key] for key in ("best_metric", "stopped_early")}
        engine.fire("after_fit", report=report, **summary)
        return run.recorder.losses, report

    def evaluate(self, data: Any = None, **options: Any) -> dict[str, float]:
        """Return `eval_loss` and the loss's metrics on batches, in eval mode.

        `options` are the dataflow's, and apply as they do to `validation_data`. Without `data`, it takes the
        latest `fit`'s validation data and options.
        """
        given = flatten_options(options)
        if "limit" in given and not any(name.startswith("validation_") for name in given):
            raise InputError("`limit` is for training data. Give `validation_limit`, which may be None.")
        settings, flow = split_options(self._defaults | (self._last_options if data is None else {}) | given)
        data = settings.validation_data if data is None else data
        if data is None:
            raise InputError(
                "`evaluate` has no batches. Give some, or call `fit` with `validation_data` first."
            )
        if settings.precision and not self._is_fitting:
            self._learner.prepare(settings.precision)
        split = make_splits(self, flow, self._learner.loss, self)["validation"]
        batches = BatchSource(data, split, "data", seed=0).open(0)
        losses = FitEngine(self._learner, Hooks()).validate(batches, split)
        if not losses.losses:
            raise DataflowError("`data` has no batch to evaluate. Give some, and check `validation_limit`.")
        return Record(with_eval_prefix(validation_metrics(losses, split)))

    def on(
        self,
        event: str,
        fn: Function | None = None,
        priority: float = 0,
        every: int | None = None,
        once: bool = False,
        when: Function | None = None,
    ) -> Any:
        """Call `fn` with the event's dict, or the keys that it names. Without `fn`, return a decorator."""
        check_choice("event", event, EVENTS)
        registered = getattr(self, event)(fn, priority=priority, every=every, once=once, when=when)
        return registered if fn is None else self

    before_fit = _decorator("before_fit")
    before_epoch = _decorator("before_epoch")
    before_step = _decorator("before_step")
    after_backward = _decorator("after_backward")
    after_step = _decorator("after_step")
    after_batch = _decorator("after_batch")
    before_validation = _decorator("before_validation")
    after_validation_batch = _decorator("after_validation_batch")
    after_validation = _decorator("after_validation")
    checkpoint = _decorator("checkpoint")
    after_epoch = _decorator("after_epoch")
    after_fit = _decorator("after_fit")

    def register_hook_pack(self, name: str, pack: Function | Mapping[str, Function]) -> Self:
        """Name a function of the trainer and options that installs hooks, or a mapping of events to hooks."""
        if not (callable(pack) or isinstance(pack, Mapping)):
            raise InputError(
                f"The hook pack `{name}` is {pack!r}. Give a function of the trainer, or a mapping."
            )
        if not callable(pack):
            for event in pack:
                check_choice("event", event, EVENTS)
        self._packs[name] = pack
        return self

    def use_hook_pack(self, name: str, **options: Any) -> Self:
        """Install a pack. The options go to its function, or to `on` for each hook of a mapping."""
        check_choice("hook pack", name, self._packs)
        pack = self._packs[name]
        if callable(pack):
            pack(self, **options)
        else:
            for event, hook in pack.items():
                self.on(event, hook, **options)
        return self

    def register_metric(self, name: str, fn: Function) -> Self:
        """Name a function for `metric` or `monitor`."""
        if not callable(fn):
            raise InputError(f"The metric `{name}` is {fn!r}. Give a function of an epoch's dict.")
        self._metrics[name] = fn
        return self

    def with_fit_defaults(self, **options: Any) -> Self:
        """Return a trainer of the same model and optimizer, with its own copy of all that is registered."""
        other = copy.copy(self)
        vars(other).update(
            {name: value.copy() for name, value in vars(self).items() if type(value) in (dict, Hooks)}
        )
        other._defaults |= check_options(options)
        return other

    def register_fit_preset(self, name: str, **options: Any) -> Self:
        self._presets[name] = check_options(options)
        return self

    def fit_with(self, name: str, data: Any, **options: Any) -> list[float]:
        return self._fit(data, options, _look_up("preset", name, self._presets))[0]

    def fit_report_with(self, name: str, data: Any, **options: Any) -> Report:
        return self._fit(data, options, _look_up("preset", name, self._presets))[1]

    def register_task(self, name: str, **options: Any) -> Self:
        self._tasks[name] = check_options(options)
        return self

    def fit_task(self, name: str, data: Any, **options: Any) -> list[float]:
        """Train as a task says: `classification`, `regression`, `language_modeling` or a registered one."""
        return self._fit(data, options, _look_up("task", name, self._tasks))[0]

    def fit_task_report(self, name: str, data: Any, **options: Any) -> Report:
        return self._fit(data, options, _look_up("task", name, self._tasks))[1]

    def artifact_policy(
        self, *, checkpoint: Any = UNSET, retention: Any = UNSET, resume: Any = UNSET, run_bundle: Any = UNSET
    ) -> Any:
        """Set what each `fit` saves, keeps and resumes from. With no argument, return a copy."""
        sections = {
            "checkpoint": checkpoint,
            "retention": retention,
            "resume": resume,
            "run_bundle": run_bundle,
        }
        given = {name: value for name, value in sections.items() if value is not UNSET}
        if not given:
            return self._policy.to_dict()
        self._policy = self._policy.with_arguments(given)
        return self

    def run_bundle(self, report: Report | None = None, config: Options | None = None) -> dict[str, Any]:
        """Return a config, the report and the last checkpoint of the latest `fit`, for `resume_from`."""
        if self._last is None:
            raise InputError("A run bundle describes a run, and this trainer has had none. Call `fit` first.")
        return make_bundle(config, self._last[0] if report is None else report, self._last[1])

    def save_run_bundle(
        self, path: StrictPath, report: Report | None = None, config: Options | None = None
    ) -> str:
        """Write `run_bundle` as JSON, and return the path."""
        return write_bundle(path, self.run_bundle(report, config))


def _look_up(what: str, name: str, known: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    check_choice(what, name, known)
    return known[name]
