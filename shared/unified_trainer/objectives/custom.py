"""Objectives of a user's own: one function on tokens or on pairs, which gets the arguments that it names."""

from collections.abc import Collection, Mapping
from typing import Any

from unified_trainer.config.objective import CustomObjectiveConfig
from unified_trainer.engine.objective import Chunk, Namespace, TokenValues
from unified_trainer.evaluation.losses import CROSS_ENTROPY
from unified_trainer.objectives.preferences import PairObjective, Replies
from unified_trainer.objectives.tokens import TokenObjective
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer.utils.trees import describe
from unified_trainer.utils.user_code import VARIADIC, import_function, parameters_of

_OF_A_REFERENCE = ("reference_chosen", "reference_rejected")
_OFFERED = {
    "tokens": ("xp", "log_probs", "logits", "labels"),
    "pairs": ("xp", "chosen", "rejected", "chosen_length", "rejected_length", *_OF_A_REFERENCE),
}


class _UserLoss:
    """A user's function, imported and checked against what it can be given."""

    def __init__(self, settings: CustomObjectiveConfig) -> None:
        self._settings, self._title = settings, f"`objective.loss`, {settings.loss},"
        self._function = import_function(settings.loss, "objective.loss")
        parameters = parameters_of(self._function) or []
        named = {one.name: one for one in parameters if one.kind not in VARIADIC}
        self.names = [name for name in _OFFERED[settings.takes] if name in named]
        """The offered arguments that the function names."""
        self._check_given([name for name, one in named.items() if one.default is one.empty])
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        for name in settings.args:
            if name in _OFFERED[settings.takes] or not (name in named or takes_all):
                own = quoted(other for other in named if other not in self.names) or "none"
                raise InputError(f"`objective.args` has `{name}`, but {self._title} takes these: {own}.")
        if not {"log_probs", "logits", "chosen", "rejected"}.intersection(self.names):
            offered = quoted(_OFFERED[settings.takes])
            raise InputError(f"{self._title} takes nothing that the model computes. Name some of {offered}.")
        if settings.reference and not self.has_reference:
            problem = f"has no effect, since {self._title} does not take {quoted(_OF_A_REFERENCE)}"
            raise InputError(f"`objective.reference` {problem}. Remove it.")

    @property
    def has_reference(self) -> bool:
        return any(name in self.names for name in _OF_A_REFERENCE)

    def _check_given(self, required: Collection[str]) -> None:
        for name in required:
            if name in self.names or name in self._settings.args:
                continue
            kind = next((kind for kind, offered in _OFFERED.items() if name in offered), None)
            offered = quoted(_OFFERED[self._settings.takes])
            fix = f"Set `objective.args.{name}`, or name it after one of {offered}"
            fix = f"For that, set `objective.takes: {kind}`" if kind else fix
            raise InputError(f"{self._title} needs an argument `{name}`. {fix}.")

    def __call__(self, count: int, **offered: Any) -> TokenValues:
        """Return the function's losses and metrics for so many tokens or pairs."""
        result = self._function(**{name: offered[name] for name in self.names}, **self._settings.args)
        has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        losses, metrics = result if has_metrics else (result, {})
        for name, values in {"loss": losses, **{f"metric `{key}`": x for key, x in metrics.items()}}.items():
            if (shape := getattr(values, "shape", None)) is None or tuple(shape) != (count,):
                found = describe(values) if shape is None else f"an array of shape {tuple(shape)}"
                raise InputError(
                    f"{self._title} returned {found} as its {name}, for {count} {self._settings.takes}. "
                    "Return an array with a value for each, and take no mean."
                )
        return TokenValues(losses, {name: values * 1.0 for name, values in metrics.items()})


class CustomTokenObjective(TokenObjective):
    """A user's loss for each target."""

    def __init__(self, settings: CustomObjectiveConfig) -> None:
        self._loss = _UserLoss(settings)

    def per_token(self, xp: Namespace, chunk: Chunk) -> TokenValues:
        log_probs, (logits, labels, _) = super().per_token(xp, chunk).value, chunk
        losses, metrics = self._loss(len(labels), xp=xp, log_probs=log_probs, logits=logits, labels=labels)
        return TokenValues(losses, {**metrics, CROSS_ENTROPY: -log_probs})


class CustomPairObjective(PairObjective):
    """A user's loss for each pair."""

    def __init__(self, settings: CustomObjectiveConfig) -> None:
        self._loss = _UserLoss(settings)
        self.has_reference = self._loss.has_reference

    def per_pair(self, xp: Namespace, chosen: Replies, rejected: Replies) -> TokenValues:
        values = (value for both in zip(chosen, rejected, strict=True) for value in both)
        return self._loss(len(chosen.length), **dict(zip(_OFFERED["pairs"], (xp, *values), strict=True)))
