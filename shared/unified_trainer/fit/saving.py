"""The state of a learner and of its options in a checkpoint of `fit`: how it is stored, and loaded."""

from dataclasses import replace
from typing import Any

from unified_trainer.checkpoint.folder import Checkpoint
from unified_trainer.checkpoint.ledger import FIT, Entry
from unified_trainer.checkpoint.values import decode, encode
from unified_trainer.engine.protocol import OPTIMIZER, TensorState
from unified_trainer.fit.learner import Learner
from unified_trainer.fit.options import FitOptions
from unified_trainer.model_io.restore import restore
from unified_trainer.utils.errors import InputError

_KEPT_OPTIONS = ("gradient_accumulation_steps", "precision")


def check_storable(learner: Learner, metadata: Any) -> None:
    """Refuse what no checkpoint can hold before the first step, so that no epoch is lost to it."""
    encode(metadata, "metadata")
    learner.tensor_state()
    optimizer, extra = learner.state_dict()
    encode(extra, "model", lambda name, tensor: None)
    encode(optimizer, OPTIMIZER, lambda name, tensor: None)


def state_to_store(
    learner: Learner, options: FitOptions, seed: int, entries: list[Entry]
) -> tuple[dict[str, Any], TensorState]:
    """Return the plain values and the tensors from which a run can go on. `entries` are the ledger's."""
    plain = {"seed": seed} | {name: getattr(options, name) for name in ("metadata", *_KEPT_OPTIONS)}
    tensors: dict[str, Any] = {}
    stored = encode(plain | {"line": entries, "kind": learner.optimizer_kind()}, "")
    optimizer, extra = learner.state_dict()
    stored["optimizer"] = encode(optimizer, "", tensors.__setitem__)
    stored["extra"] = encode(extra, "model", tensors.__setitem__)
    return stored, learner.tensor_state(**{OPTIMIZER: tensors})


def options_to_continue(options: FitOptions, checkpoint: Checkpoint) -> FitOptions:
    """Return the options of a resumed run, which keeps its stored values for those that are not given."""
    stored = checkpoint.trainer_state(FIT)
    if options.seed not in (None, stored["seed"]):
        raise InputError(f"`seed` is {options.seed}, but the checkpoint's is {stored['seed']}. Leave it out.")
    kept = {name: getattr(options, name) or stored.get(name) for name in _KEPT_OPTIONS}
    return replace(options, seed=stored["seed"], **kept)


def load_state(learner: Learner, checkpoint: Checkpoint) -> None:
    """Load the weights, the optimizer's state and the counters. Nothing changes unless all of it fits."""
    stored, manifest = checkpoint.trainer_state(FIT), checkpoint.manifest
    if manifest.backend != learner.backend or decode(stored["kind"]) != learner.optimizer_kind():
        raise InputError(
            f"{checkpoint.path} holds the state of {manifest.backend}'s {decode(stored['kind'])}, which does "
            f"not fit {learner.backend}'s {learner.optimizer_kind()}. Build the optimizer as it was, or take "
            "only the weights, with `load_into`."
        )
    checkpoint.verify()
    restore(learner.tensor_state(), checkpoint, (), dtypes=True)
    tensors = dict(checkpoint.tensors(OPTIMIZER))
    encoded = [stored["optimizer"], stored.get("extra", {})]
    learner.load_state_dict(*decode(encoded, lambda name: learner.from_host(tensors[name])))
    is_dynamic = bool(learner.rule.growth_interval) and stored.get("precision") == "fp16"
    learner.write_counters(manifest.counters(learner.rule.initial_counters(), keeps_loss_scale=is_dynamic))
