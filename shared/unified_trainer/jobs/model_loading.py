"""From a saved model to an engine that holds it, and to its tokenizer."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

from unified_trainer.config.schema import TOKENIZER_SIZES, OptimizerConfig, TrainingConfig
from unified_trainer.data.tokenizing.loading import load_tokenizer
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.distributed.assignment import SINGLE_DEVICE, DeviceAssignment
from unified_trainer.engine.protocol import WEIGHTS, LanguageEngine, TensorState
from unified_trainer.engine.recipe import INFERENCE, Recipe
from unified_trainer.model_io.frozen_base import FrozenBase
from unified_trainer.model_io.loading import CheckpointModel, LoadOptions, open_model
from unified_trainer.model_io.restore import check_fit, load_model, write_model
from unified_trainer.model_io.rwkv_state import RWKVState
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.model_io.transformers_model import Outlined
from unified_trainer.models import TextModelConfig
from unified_trainer.models.adapter import AdapterPlan
from unified_trainer.models.family import FamilyConfig
from unified_trainer.models.outline import Outline
from unified_trainer.models.parameter import Parameter
from unified_trainer.plugins.backends import Backend, choose_backend
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer.utils.errors import InputError, quoted

log = logging.getLogger(__name__)


def open_for_command(model: Path, options: LoadOptions | None) -> SavedModel:
    saved = open_model(model, options)
    if options and options.base and not saved.config.has_adapter:
        raise InputError(f"`--base` is for an adapter, but {saved.path} is a whole model. Leave it out.")
    return saved


def frozen_base(
    model: TextModelConfig, saved: SavedModel | None, *, trains: bool = True
) -> FrozenBase | None:
    """Return the base of an adapter, or a quantized model that is only evaluated. None freezes nothing."""
    if saved and (model.has_adapter or (not trains and saved.packed_formats())):
        return FrozenBase(saved.base or saved, model)
    return None


def language_engine(
    model: TextModelConfig,
    backend: Backend,
    saved: SavedModel | None,
    optimizer: OptimizerConfig,
    training: TrainingConfig,
    assignment: DeviceAssignment = SINGLE_DEVICE,
    *,
    trains: bool = True,
    dropout: bool = True,
) -> LanguageEngine:
    """Build an engine that is ready for the tensors of `saved`."""
    frozen = frozen_base(model, saved, trains=trains)
    if frozen and model.frozen_dtype == "auto":
        model = model.model_copy(update={"frozen_dtype": frozen.dense_dtype})

    def recipe_for(parameters: Iterable[Parameter]) -> Recipe:
        return replace(Recipe.create(parameters, optimizer, training, assignment), dropout=dropout)

    if model.type != "transformers":
        packed = frozen.formats if frozen else {}
        return backend.load().build_engine(model, replace(recipe_for(model.trained(packed)), packed=packed))
    assert saved is not None
    return backend.load_for_transformers().build_transformers(model, saved.base or saved, recipe_for)


def load_language_model(
    engine: TensorState, model: TextModelConfig, saved: SavedModel, *, ema: bool = False, trains: bool = True
) -> None:
    """Write the weights: base and adapter apart if the engine has an adapter, and else merged."""
    frozen = frozen_base(model, saved, trains=trains)
    if not (frozen.saved if frozen else saved).folder_to_load():  # Or the engine has read it already.
        if frozen:
            write_model(
                engine, outline_of(engine, model).fitted(frozen.for_engine(), frozen.saved.stored_specs())
            )
        elif _is_reshaped(model, saved.config):
            write_model(engine, outline_of(engine, model).fitted(saved.weights(ema=ema), saved.specs()))
        else:
            load_model(engine, saved, ema=ema)
    if model.has_adapter and saved.base:
        fix = "Remove its fields but `dropout`: they follow from the adapter."
        check_fit(engine.layouts()[WEIGHTS].stored, saved.stored_specs(), saved.path, "`model.lora`", fix=fix)
        write_model(engine, saved.stored_tensors(ema=ema))


def _is_reshaped(model: TextModelConfig, saved: TextModelConfig) -> bool:
    if model.type == "transformers" and saved.type == "transformers" and model.untie_head > saved.untie_head:
        return True
    return bool(model.add_tokens) and model.vocab_size > saved.vocab_size


def outline_of(engine: TensorState, model: TextModelConfig) -> Outline:
    return model.outline() if isinstance(model, FamilyConfig) else cast(Outlined, engine).outline


def adapter_plan_of(engine: TensorState, model: TextModelConfig) -> AdapterPlan | None:
    return cast(Outlined, engine).adapter_plan if model.type == "transformers" else model.adapter_plan()


def load_engine(saved: SavedModel, backend: str, *, ema: bool, precision: str = "fp32") -> LanguageEngine:
    """Return an engine that holds the model, and computes its products in `precision`."""
    if precision not in PRECISIONS:
        raise InputError(f"`--precision` is {precision!r}. Give one of {quoted(PRECISIONS)}.")
    if precision == "fp16" and (problem := saved.config.fp16_problem):
        raise InputError(f"`--precision` is fp16, {problem}. Give bf16 or fp32.")
    if ema:
        saved.stored_tensors(ema=True)  # It refuses at once if there are none.
    chosen = choose_backend(backend, saved.run.backend if saved.run else None, saved.config)
    model, (optimizer, training) = _with_narrow_matrices(saved, precision), INFERENCE
    training = training.model_copy(update={"precision": precision})
    engine = language_engine(model, chosen, saved, optimizer, training, trains=False)
    load_language_model(engine, model, saved, ema=ema, trains=False)
    log.info("Opened %s on %s.", saved.path, chosen.name)
    return engine


def _with_narrow_matrices(saved: SavedModel, precision: str) -> TextModelConfig:
    """Return the model's settings, with its dense matrices no wider than their files or its products."""
    model = saved.config
    if not isinstance(model, FamilyConfig) or model.frozen_dtype != "auto":
        return model
    if precision == "fp32" and not frozen_base(model, saved, trains=False):
        precision = saved.stored_in
    return model if precision == "fp32" else model.model_copy(update={"frozen_dtype": precision})


def tokenizer_of(saved: SavedModel) -> Tokenizer:
    """Return the model's tokenizer. If it brings none, the number of its ids may tell which it is."""
    if isinstance(saved, CheckpointModel) and saved.tokenizer:
        saved.checkpoint.tokenizer_files()  # This verifies them.
        return load_tokenizer(saved.tokenizer, [saved.path], only_near=True)
    if isinstance(saved, RWKVState):
        return tokenizer_of(saved.base)
    size = saved.config.vocab_size
    if saved.tokenizer:
        if (tokenizer := load_tokenizer(saved.tokenizer)).size_without_added > size:
            raise InputError(
                f"The tokenizer of {saved.path} does not fit it: it has {tokenizer.size:,} ids, and the "
                f"model {size:,}. Put the model's own tokenizer beside it."
            )
        return tokenizer
    for name, sizes in TOKENIZER_SIZES.items():
        if size in sizes:
            log.info(
                "%s has %s token ids, so its tokenizer is taken to be %s.", saved.path, f"{size:,}", name
            )
            return load_tokenizer(name)
    fix = "Name a byte model or a World model." if saved.path.is_file() else "Save its tokenizer beside it."
    raise InputError(f"{saved.path} has {size:,} token ids, for which this version has no tokenizer. {fix}")


def check_tokenizer_fits(tokenizer: Tokenizer, name: str, saved: SavedModel) -> None:
    """Refuse a tokenizer whose ids differ from the model's. It may add tokens, and rename special ones."""
    if saved.is_custom or saved.tokenizer in (None, name):
        return
    original = tokenizer_of(saved)
    if (first := first_differing_id(original, tokenizer)) is not None:
        raise InputError(
            f"`data.tokenizer` is {name}, which does not fit {saved.path}: id {first} is "
            f"{tokenizer.decode([first])!r} in it, but {original.decode([first])!r} to the model. Remove the "
            f"field, and the model's own tokenizer is used."
        )


def first_differing_id(one: Tokenizer, other: Tokenizer) -> int | None:
    """Return the first id that both tokenizers have, and that stands for other bytes in each."""
    pairs = enumerate(zip(one.pieces, other.pieces, strict=False))
    return next((at for at, (mine, theirs) in pairs if mine != theirs), None)
