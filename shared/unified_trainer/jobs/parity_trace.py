"""Records what one backend computes from a config, for `parity` to compare."""

import itertools
import logging
from dataclasses import dataclass, replace

import numpy as np

from unified_trainer.config.schema import RunConfig
from unified_trainer.engine.layout import BiasFold, TensorSpec
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Array, Step, StepBatch, StepResult, TensorState
from unified_trainer.engine.recipe import Recipe
from unified_trainer.engine.recurrent import recurrent_renames
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.engines import build_engine, custom_model_scope
from unified_trainer.jobs.resolve.train_tokens import resolve_train_tokens
from unified_trainer.jobs.train.objective import ObjectiveSetup, set_up_objective
from unified_trainer.jobs.train.start import branch, start_afresh
from unified_trainer.loop.bookkeeper import Listener
from unified_trainer.loop.loop import Loop
from unified_trainer.loop.plan import Plan
from unified_trainer.model_io.restore import (
    check_fit,
    missing_bias_error,
    model_specs,
    restart_average,
    with_saved_names,
    write_model,
)
from unified_trainer.models import ModelConfig
from unified_trainer.plugins.backends import Backend
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trace:
    """The values that one backend computed. Gradients run from the last layer back."""

    backend: str
    specs: dict[str, TensorSpec]
    outputs: dict[str, Array]
    gradients: dict[str, Array]
    before: dict[str, Array]
    """The model's tensors at the start."""
    after: dict[str, dict[str, Array]]
    """Each group of tensors after one update."""
    losses: dict[int, float]
    """The loss of each step."""
    folds: dict[str, BiasFold]
    lacking: list[str]
    """The second biases of the GRUs that have none inside their reset gate."""
    rows: int
    """The size of the batch of that update, for a user's model."""
    sampled: list[StepBatch] | None
    """GRPO's batches. The other backends take them over, since their own would part ways at a near tie."""


class _Losses(Listener):
    def __init__(self) -> None:
        self.by_step: dict[int, float] = {}

    def log(self, step: Step, result: StepResult) -> None:
        self.by_step[step.number] = float(result.loss)


def trace_backend(backend: Backend, config: RunConfig, steps: int, first: Trace | None) -> Trace:
    """Run one pass, one update and some steps. After a `first` backend, it starts from that one's weights."""
    log.info("Running %s.", backend.name)
    with custom_model_scope(config, backend, dropout=False) as custom_model:
        data = open_data(config, custom_model)
        start = branch(config, data) if config.checkpoint.branch_from else start_afresh(config, data)
        start.check_can_go_on(config)
        config = resolve_train_tokens(config, data, start)
        so_far = replace(start, last_step=start.state.step + steps)
        objective = set_up_objective(config, backend, data, so_far)
        objective.before_engine()
        engine, recipe = build_engine(config, backend, custom_model, start.saved), Recipe.for_run(config)
        tensors = with_saved_names(engine, first.specs) if first else engine
        buffers = () if config.model.has_adapter else (BUFFERS,)  # Under an adapter, they are the base.
        specs = model_specs(tensors) if buffers else tensors.layouts()[WEIGHTS].stored
        if first:
            _check_comparable(tensors, specs, backend.name, first)
        start.load_into(engine, config)
        objective.connect(engine)
        before = first.before if first else _read(tensors, WEIGHTS, *buffers)
        state = start.state._replace(best=None)
        plan = Plan(config.seed, start.schedule, last_step=state.step + steps, log_interval=1)

        def reset() -> None:
            for group in recipe.slots:
                for name, spec in engine.layouts()[group].stored.items():
                    engine.write(group, name, np.zeros(spec.shape, spec.dtype))
            engine.write_counters(recipe.rule.initial_counters())
            write_model(tensors, before.items())
            restart_average(engine)
            if start.source:
                start.load_into(engine, config)

        reset()
        step_batches = first.sampled if first and first.sampled else _step_batches(objective, steps)
        batch = step_batches[0].micro_batches[0]
        outputs = engine.outputs(batch)
        renamed = recurrent_renames(model_specs(engine), model_specs(tensors))
        gradients = {renamed.get(name, name): value for name, value in engine.gradients(batch).items()}
        if custom_model:
            outputs["the loss in evaluation mode"] = np.array(float(engine.evaluate(batch).mean))
        # One update from that same batch, at the peak learning rate: in a warm-up it would drown in rounding.
        at_peak = replace(plan, schedule=lambda _: config.optimizer.learning_rate)
        Loop(engine, [replace(step_batches[0], micro_batches=[batch])], at_peak, state).run()
        after = {group: _read(tensors, group) for group in (*recipe.weight_groups, *recipe.slots, *buffers)}
        reset()
        losses = _Losses()
        Loop(engine, step_batches, plan, state, listener=losses).run()
    if isinstance(config.model, ModelConfig):
        order = [parameter.name for parameter in config.model.trained()]
    else:  # The order in which their layers ran
        indices = {layer: index for index, layer in enumerate(outputs)}
        order = sorted(gradients, key=lambda name: indices.get(name.rpartition(".")[0], -1))
    weights = tensors.layouts()[WEIGHTS]
    return Trace(
        backend=backend.name,
        specs=specs,
        outputs=outputs,
        gradients={name: gradients[name] for name in reversed(order)},
        before=before,
        after=after,
        losses=losses.by_step,
        folds=weights.folds,
        lacking=[fold.second for fold in weights.incomplete_folds()],
        rows=batch.size if custom_model else 1,
        sampled=step_batches if config.objective.type == "grpo" else None,
    )


def _step_batches(objective: ObjectiveSetup, steps: int) -> list[StepBatch]:
    """Return the first steps' batches. GRPO's are all sampled now, and those without a signal go last."""
    batches = list(itertools.islice(objective.data.feed.step_batches(objective.start.state.position), steps))
    if objective.failure:
        raise objective.failure
    batches.sort(key=lambda batch: batch.metrics.get("no_signal") == 1)
    if batches[0].metrics.get("no_signal") == 1:
        raise InputError(
            f"In {steps} steps, all completions of each prompt had the same reward, so there is no gradient "
            "to compare. Raise `--steps`, or give a reward that tells them apart."
        )
    return batches


def _check_comparable(tensors: TensorState, specs: dict[str, TensorSpec], backend: str, first: Trace) -> None:
    check_fit(specs, first.specs, f"The model on {first.backend}", f"that on {backend}")
    trained = tensors.layouts()[WEIGHTS]
    expected = {name: first.specs[name] for name in first.gradients}
    check_fit(trained.stored, expected, f"What trains on {first.backend}", f"what trains on {backend}")
    if differing := {fold.second for fold in trained.incomplete_folds()} ^ set(first.lacking):
        name = min(differing)
        raise missing_bias_error(name, f"The model on {backend if name in first.lacking else first.backend}")


def _read(tensors: TensorState, *groups: str) -> dict[str, Array]:
    return {name: tensors.read(group, name) for group in groups for name in tensors.layouts()[group].stored}
