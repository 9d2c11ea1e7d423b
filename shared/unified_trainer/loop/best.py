"""The best evaluation so far, and patience."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from unified_trainer.utils.errors import InputError, quoted

_FALLS = re.compile(
    r".*(loss|perplexity)\d*|losses|ppl|bits|bp[bcd]|nll|x?ce|xent|crossentropy|kld?|divergence|deviance|brier"
    r"|err(ors?)?|r?msl?e|nrmse|mae|medae|s?mape|mase|l[12]|crps|[cwpe]er|ece|fid|lpips|dist(ance)?|cost"
    r"|regret|fpr|fnr|false|miss(es)?|misclassification|sse|rss|wape|rmspe|pinball|hamming|[ab]ic|residual"
)
_RISES = re.compile(
    r"acc(uracy)?|correct|f1|fbeta|precision|recall|sensitivity|specificity|(au)?roc|auc|auprc|m?ap|mcc|kappa"
    r"|r2|corr(elation)?|pearsonr?|spearmanr?|m?iou|dice|bleu|rouge\w*|em|match|ndcg|mrr|psnr|ssim|reward"
    r"|hits?|wins?|success|quality|fitness|agreement|similarity"
)


def direction_of(name: str) -> bool | None:
    """Return whether greater is better for a metric of this name, or None if the name does not say.

    The word `loss` decides, or else the last known one, and `neg` reverses it: `loss_dice` and
    `val_error_rate` fall, and `neg_mse` rises.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[a-z]+\d*", re.sub(r"cross.entropy", "crossentropy", spaced))
    deciding = ["loss"] if "loss" in words else words[::-1]
    for word in deciding:
        if _RISES.fullmatch(word):
            return "neg" not in words
        if _FALLS.fullmatch(word):
            return "neg" in words
    return True if "score" in words else None


@dataclass(frozen=True)
class Best:
    """The best value of a metric so far, with the number of evaluations since."""

    metric: str
    greater_is_better: bool
    data: str
    """The identity of the validation data, or of the task. Values from other data do not compare."""
    value: float | None = None
    step: int | None = None
    stale: int = 0
    """The evaluations in a row without a new best."""

    @classmethod
    def of(cls, metric: str, greater_is_better: bool | None, data: str = "") -> "Best":
        """Start with no best. Without a direction, losses and errors are to fall, and all else to rise."""
        if greater_is_better is None:
            greater_is_better = direction_of(metric) is not False
        return cls(metric, greater_is_better, data)

    @property
    def improved(self) -> bool:
        """Return whether the latest evaluation is the best."""
        return self.value is not None and not self.stale

    def after(self, step: int, metrics: Mapping[str, float], min_delta: float = 0.0) -> "Best":
        """Return the best after an evaluation. A value that is not finite never wins, and nor does a tie."""
        if self.metric not in metrics:
            raise InputError(
                f"`metric_for_best_model` is `{self.metric}`, but the evaluation at step {step} gave only "
                f"{quoted(metrics)}. Name one of these."
            )
        value = metrics[self.metric]
        sign = 1 if self.greater_is_better else -1
        if math.isfinite(value) and (self.value is None or sign * (value - self.value) > min_delta):
            return replace(self, value=value, step=step, stale=0)
        return replace(self, stale=self.stale + 1)

    def exhausts(self, patience: int | None) -> bool:
        return patience is not None and self.stale >= max(1, patience)

    def measures_like(self, other: "Best") -> bool:
        """Return whether both have the same metric, direction and data."""
        return replace(other, value=self.value, step=self.step, stale=self.stale) == self
