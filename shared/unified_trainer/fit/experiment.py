"""A named recipe: how to build a trainer, and what to fit it on."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar

from unified_trainer.fit.options import check_options
from unified_trainer.fit.report import Report
from unified_trainer.fit.trainer import Fitter
from unified_trainer.utils.user_code import bind_context, parameters_of


class BaseExperiment:
    """A trainer's arguments and its data under one name. The trainer is built on first use.

    `model` and `optimizer` are values or factories, which are called once; that of the optimizer may take the
    model. `options` are those of the trainer and of `fit`.
    """

    _trainer_class: ClassVar[Callable[..., Fitter]]

    def __init__(
        self,
        name: str,
        model: Any,
        optimizer: Any,
        loss_fn: Callable[..., Any],
        train: Any,
        validation: Any = None,
        **options: Any,
    ) -> None:
        self.name, self._train = name, train
        self._arguments = model, optimizer, loss_fn
        names = [parameter.name for parameter in parameters_of(type(self)._trainer_class) or ()]
        self._trainer_options = {key: options.pop(key) for key in names if key in options}
        self._options = dict(check_options(options))
        if validation is not None:
            self._options["validation_data"] = validation
        self._latest: tuple[Report, dict[str, Any]] | None = None

    @cached_property
    def trainer(self) -> Fitter:
        model, optimizer, loss_fn = self._arguments
        if isinstance(model, type) or (callable(model) and not hasattr(model, "parameters")):
            model = model()
        if callable(optimizer):
            factory = bind_context(optimizer, ("model",), "`optimizer`", subject_is_optional=True)
            optimizer = factory({"model": model})
        return type(self)._trainer_class(model, optimizer, loss_fn, **self._trainer_options)

    def run(self, **overrides: Any) -> list[float]:
        """Fit, and return each batch's loss. Another call trains the same model further."""
        losses, report = self.trainer._fit(self._train, overrides, self._options)
        self._latest = report, self._options | overrides
        return losses

    def report(self, **overrides: Any) -> Report:
        """Return the latest run's report. It runs first if there was none, or if there are overrides."""
        if overrides or self._latest is None:
            self.run(**overrides)
        assert self._latest is not None
        return self._latest[0]

    def save_run_bundle(self, path: str | os.PathLike[str], config: Mapping[str, Any] | None = None) -> str:
        """Save the bundle of `report`, with the experiment's name and options in its config."""
        report = self.report()
        assert self._latest is not None
        left_out = ("validation_data", "resume_from")
        options = {key: value for key, value in self._latest[1].items() if key not in left_out}
        described = {"name": self.name, "options": self._trainer_options | options}
        return self.trainer.save_run_bundle(path, report, described | dict(config or {}))
