"""The loss and a user's metrics over the validation loader."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from unified_trainer.dataflow import global_rng
from unified_trainer.dataflow.reduce import nan_if_none
from unified_trainer.dataflow.source import BatchSource
from unified_trainer.engine.protocol import WEIGHTS, Array, LossOutput
from unified_trainer.engine.user_loss import Call, Loss, is_scalar
from unified_trainer.evaluation.losses import accumulate_losses, merge_metrics, with_eval_prefix
from unified_trainer.loop.plan import LoopState
from unified_trainer.utils.errors import BatchOrigin, DataflowError, quoted
from unified_trainer.utils.seeds import derive_seed
from unified_trainer.utils.trees import describe, is_array, is_numpy, map_leaves
from unified_trainer_jax._plugin import LOSS_EXTRAS
from unified_trainer_jax.custom import extras_for
from unified_trainer_jax.engine import JaxEngine
from unified_trainer_jax.tensors import to_host

Function = Callable[..., Any]


class Evaluator:
    """Averages the loss's metrics and other scalars by its weights. Gathers arrays for `finalize_metrics`."""

    def __init__(
        self, source: BatchSource, ahead: int, compute: Function | None, finalize: Function | None
    ) -> None:
        self.source, self._ahead, self._finalize = source, ahead, finalize
        self._compute = compute and Loss(
            compute, takes_model=True, extras=LOSS_EXTRAS, any_name=True, role="`compute_metrics`"
        )

    def __call__(self, engine: JaxEngine, to_device: Function, state: LoopState) -> dict[str, float]:
        arrays: dict[str, list[Array]] = defaultdict(list)
        kinds: list[dict[str, bool]] = []

        def evaluate(call: Call, origin: BatchOrigin) -> LossOutput:
            key = derive_seed(self.source.seed, "evaluation", state.step, origin.batch_index)
            mean, weight, loss_metrics = engine.evaluate(call, key)
            values = self._compute_metrics(engine, call, key)
            kinds.append({name: is_scalar(value) for name, value in values.items()})
            if kinds[-1] != kinds[0]:
                raise DataflowError(
                    f"`compute_metrics` gave {quoted(kinds[-1])}, but for the first batch "
                    f"{quoted(kinds[0])}. Give the same names each time, each always a scalar or always an "
                    "array."
                )
            for name in [name for name, scalar in kinds[0].items() if not scalar]:
                arrays[name].append(to_host(values.pop(name)))
            return LossOutput(mean, weight, {**loss_metrics, **values})

        with global_rng.preserved():
            batches = self.source.open(state.epoch)
            losses = accumulate_losses(batches, self.source.split, evaluate, to_device, self._ahead)
        if not losses.losses:
            raise DataflowError(
                "`validation_dataloader` has no batch. Give some, and check `validation_limit`."
            )
        metrics = losses.metrics()
        if self._finalize:
            gathered = {name: np.concatenate(chunks) for name, chunks in arrays.items()}
            means = {name: metrics[name] for name in kinds[0] if name in metrics}
            metrics |= _check_metrics(self._finalize(means | gathered), "finalize_metrics", arrays=False)
        loss = {"loss": nan_if_none(losses.loss(self.source.split.reduce))}
        return with_eval_prefix(merge_metrics(loss, metrics))

    def _compute_metrics(self, engine: JaxEngine, call: Call, seed: int) -> dict[str, Any]:
        if self._compute is None:
            return {}
        batch = call.kwargs or (call.args[0] if len(call.args) == 1 else call.args)
        batch = map_leaves(lambda leaf: jax.device_put(leaf) if is_numpy(leaf) else leaf, batch)
        arguments = self._compute.arguments(batch, call.size, named=bool(call.kwargs))
        key = jax.random.key(seed >> 33)
        with engine.mesh_context():
            model = engine.graph.merge(engine.tensors[WEIGHTS] | engine.buffers, "evaluate", key)
            values = self._compute.invoke(model, arguments, **extras_for(self._compute, model, key, False))
        return _check_metrics(values, "compute_metrics", arrays=self._finalize is not None)


def _check_metrics(values: Any, function: str, *, arrays: bool) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise TypeError(
            f"`{function}` must return a mapping from names to values, but it gave {describe(values)}."
        )
    for name, value in values.items():
        if not isinstance(name, str) or name in ("loss", "eval_loss"):
            raise DataflowError(
                f"`{function}` gave a metric named {name!r}. Give it a text other than `loss`."
            )
        if not (is_scalar(value) or (arrays and is_array(value))):
            could_gather = function == "compute_metrics" and not arrays
            fix = " To gather rows, give `finalize_metrics` too." if could_gather else ""
            raise DataflowError(
                f"`{function}` gave {describe(value)} as `{name}`, which must be a scalar.{fix}"
            )
    return dict(values)
