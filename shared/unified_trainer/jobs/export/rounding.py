"""The model that an export should compute: the run's settings, with weights as its type rounds them."""

from collections.abc import Callable, Mapping

import numpy as np

from unified_trainer.engine.layout import TensorSpec
from unified_trainer.engine.protocol import BUFFERS, WEIGHTS, Array, LanguageEngine
from unified_trainer.engine.recipe import INFERENCE
from unified_trainer.jobs.export.engines import backend_for, engine_of, make_room, open_written
from unified_trainer.jobs.export.types import exact_type
from unified_trainer.jobs.model_loading import (
    adapter_plan_of,
    language_engine,
    outline_of,
)
from unified_trainer.model_io.export import BLOCK_TYPES, OWN_BASE, Export
from unified_trainer.model_io.frozen_base import FrozenBase
from unified_trainer.model_io.restore import write_model
from unified_trainer.model_io.saved_model import PackedTensors, SavedModel
from unified_trainer.models import TextModelConfig
from unified_trainer.models.family import DecoderConfig
from unified_trainer.models.packed import Packed, PackedFormat, row_chunks
from unified_trainer.utils.dtypes import numpy_dtype

_TABLE_SETTINGS = {"vocab_size", "layer_input_vocab_size", "tie_embeddings"}
"""What llama.cpp may need otherwise than the run has it. They give only the shapes of the token tables."""


class OtherWeights(Exception):
    """An export has weights that are not the run's, however they were rounded."""


class _Standin(SavedModel):
    """A model that lies on no disk."""

    def __init__(
        self,
        like: SavedModel,
        config: TextModelConfig,
        specs: Mapping[str, TensorSpec],
        read: Callable[[], PackedTensors],
        formats: Mapping[str, PackedFormat] = {},
        base: SavedModel | None = None,
    ) -> None:
        self.path, self.run, self.is_adapter = like.path, like.run, base is not None
        self._config, self._specs, self._read, self._formats, self._base = config, specs, read, formats, base

    @property
    def config(self) -> TextModelConfig:
        return self._config

    @property
    def base(self) -> SavedModel | None:
        return self._base

    def stored_specs(self) -> dict[str, TensorSpec]:
        return dict(self._specs)

    def packed_formats(self) -> dict[str, PackedFormat]:
        return dict(self._formats)

    def _read_tensors(self) -> PackedTensors:
        return self._read()


def rounding_of(job: Export) -> str | None:
    """Name what makes a written export's weights differ from the run's, or return None if nothing does."""
    causes = []
    if job.dtype not in ("float32", exact_type(job.saved, job.format)):
        causes.append(f"rounding to {job.type_name}")
    if job.is_adapter and not (job.out / OWN_BASE).is_dir() and _rounds_its_base(job.saved):
        causes.append("a base that is not rounded as it was in training")
    return " and ".join(causes) or None


def _rounds_its_base(saved: SavedModel) -> bool:
    assert saved.base is not None
    return FrozenBase(saved.base, saved.config).is_narrowed or bool(saved.config.quantization)


def expected_engine(job: Export) -> LanguageEngine:
    """Return an engine that computes what the export should. Raises `OtherWeights`."""
    saved = job.saved
    if not rounding_of(job):
        return engine_of(saved, job)
    if job.is_adapter:
        return engine_of(_rounded_adapter(job), job)
    if saved.config.type == "transformers":
        return _rounded_in_transformers(job)
    if job.format == "gguf":
        return engine_of(_with_matrices_of(open_written(job.out, job), job), job)
    rounded = job.converted(saved.weights(ema=job.ema))
    return engine_of(_Standin(saved, saved.config.without_adapter(), saved.specs(), lambda: rounded), job)


def _on_a_plain_base(model: TextModelConfig) -> TextModelConfig:
    return model.model_copy(update={"frozen_dtype": "auto", "quantization": None})


def _rounded_adapter(job: Export) -> SavedModel:
    """Return the adapter on the base that its consumer will load."""
    saved, base = job.saved, job.saved.base
    assert base is not None
    if (job.out / OWN_BASE).is_dir():
        as_trained, base = FrozenBase(base, saved.config), open_written(job.out / OWN_BASE, job)
        if isinstance(saved.config, DecoderConfig):
            _check_copy(base, as_trained)
    return _Standin(
        saved,
        _on_a_plain_base(saved.config),
        saved.stored_specs(),
        lambda: job.converted(saved.stored_tensors(ema=job.ema)),
        base=base,
    )


def _check_copy(copy: SavedModel, base: FrozenBase) -> None:
    """Refuse a copy of the base whose matrices are not those of training. It may have new rows."""
    readers = dict(copy.tensor_readers())
    for name, tensor in base.dense_tensors():
        if tensor.ndim < 2:  # mlx-lm keeps some norms with their 1 added, which rounds them otherwise.
            continue
        found = readers[name]()[: len(tensor)] if name in readers else np.empty(0)
        if not np.array_equal(found, tensor.astype(found.dtype)):
            raise OtherWeights(f"the base in it has another `{name}`")


def _rounded_in_transformers(job: Export) -> LanguageEngine:
    """Merge and round a model whose tensors only an engine can name."""
    saved = job.saved
    engine = engine_of(saved, job)
    plan, transposed = adapter_plan_of(engine, saved.config), outline_of(engine, saved.config).transposed
    groups = {name: group for group in (WEIGHTS, BUFFERS) for name in engine.layouts()[group].stored}
    adapter = dict(saved.stored_tensors(ema=job.ema)) if plan else {}
    rounded = {}
    for name, group in groups.items():
        tensor = engine.read(group, name)
        if plan and name in plan.packed:  # It is [out, in], however the model has it.
            tensor = plan.merged(name, Packed(plan.packed[name], tensor).decoded(), adapter)
            tensor = tensor.T if name.removesuffix(".weight") in transposed else tensor
        elif plan and name in plan.outline.parameters:
            tensor = plan.merged(name, tensor.astype(np.float32), adapter)
        rounded[name] = tensor.astype(
            numpy_dtype(job.dtype) if "float" in tensor.dtype.name else tensor.dtype
        )
    del engine
    make_room(saved, widens=True)
    engine = language_engine(
        saved.config.without_adapter(), backend_for(job), saved, *INFERENCE, trains=False
    )
    write_model(engine, ((name, rounded.pop(name)) for name in groups))
    return engine


def _with_matrices_of(file: SavedModel, job: Export) -> SavedModel:
    """Return the run with a GGUF file's rounded matrices, once each is shown to be a rounding of its own.

    No setting comes from the file, so that a wrong one cannot hide in the noise of the type.
    """
    saved, specs, formats = job.saved, file.stored_specs(), file.packed_formats()
    shape = file.config.model_dump(include=_TABLE_SETTINGS)
    model = saved.config.without_adapter().model_copy(update=shape)
    assert isinstance(model, DecoderConfig)
    readers, outline, kept = dict(file.tensor_readers()), model.outline(), {}
    for name, tensor in outline.fitted(saved.weights(ema=job.ema), saved.specs()):
        tensor = tensor[: outline.parameters[name].shape[0]] if tensor.ndim else tensor
        if not outline.parameters[name].role:
            kept[name] = tensor
        elif name not in specs or specs[name].shape != tensor.shape:
            raise OtherWeights(f"it has no `{name}` of the run's shape")
        elif not _is_rounding(readers[name](), tensor, job, formats.get(name)):
            raise OtherWeights(f"its `{name}` differs by more than {job.type_name} explains")

    def read() -> PackedTensors:
        yield from kept.items()
        yield from (one for one in file.packed_tensors() if one[0] in outline.parameters.keys() - kept.keys())

    own = {name: TensorSpec(one.shape, "float32") for name, one in outline.parameters.items()}
    return _Standin(saved, model, own | {x: specs[x] for x in own.keys() - kept.keys()}, read, formats)


def _is_rounding(found: Array, exact: Array, job: Export, format: PackedFormat | None) -> bool:
    """Return whether a matrix is what the export's type makes of the exact one."""
    if not job.is_quantized or exact.shape[-1] % 32:
        return np.array_equal(found, exact.astype(found.dtype))
    bits = format.bits if format else int(job.dtype[1])
    found, exact, errors, steps = found.reshape(-1, 32), exact.reshape(-1, 32), 0.0, 0.0
    for chunk in row_chunks(exact):
        weights = exact[chunk].astype(np.float32)
        error, largest = np.abs(found[chunk] - weights), np.abs(weights).max(-1, keepdims=True)
        step = largest / (127 if bits == 8 else 2 ** (bits - 1))
        # Half a step, with room for a scale in fp16. q4_0 has no code for the end opposite its largest.
        bound = step * np.where(np.abs(weights) > largest - step, 1.0, 0.5) + largest / 2**10 + 2**-17
        if format and job.dtype in BLOCK_TYPES and (error > bound).any():
            return False
        errors += np.square(error, dtype=np.float64).mean(-1).sum()
        steps += np.square(step, dtype=np.float64).sum()
    # A K-quant searches for its scales, so only the mean is bound. Plain rounding errs by 0.29 steps.
    return errors <= 0.5**2 * steps + len(exact) * 2**-34
