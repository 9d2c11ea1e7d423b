"""`model.quantization` for a model of Transformers: which of its matrices are packed, and their rows."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import transformers
from torch import Tensor, nn

from unified_trainer.model_io.quantized_cache import QuantizedCache
from unified_trainer.model_io.saved_model import SavedModel
from unified_trainer.models.adapter import AdapterPlan
from unified_trainer.models.packed import Packed
from unified_trainer.models.quantizer import QuantizationConfig
from unified_trainer.utils.dtypes import PRECISIONS
from unified_trainer.utils.errors import InputError, quoted
from unified_trainer_torch.tensors import to_numpy

log = logging.getLogger("unified_trainer.torch")


def with_packed(plan: AdapterPlan, model: Any, base: SavedModel, settings: QuantizationConfig) -> AdapterPlan:
    """Return the plan with each frozen linear layer packed that the model calls, and that can be.

    Embeddings, the head, routers and shared matrices stay dense. A packed matrix is always [out, in].
    """
    if not base.folder_to_load():
        raise InputError(
            f"`model.quantization` is set, but {base.path} is a run of a model that Transformers builds. "
            "Write it with `unified-trainer export --format hf`, and name that."
        )
    outline, format = plan.outline, settings.format_for(PRECISIONS[base.stored_in])
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    frozen = {name for name, weight in model.named_parameters() if uses[weight] == 1} - set(plan.whole)
    layers = [name for name in outline.layers if name not in outline.bare and f"{name}.weight" in frozen]
    fitting = [name for name in layers if format.fits(outline.layers[name][-1])]
    if not fitting:
        raise InputError(
            f"`model.quantization.group_size` is {settings.group_size}, which divides the width of no frozen "
            "linear layer. Lower it, or remove `model.quantization`."
        )
    if left := [name for name in layers if name not in fitting]:
        reason = "since `model.quantization.group_size` does not divide their width"
        log.warning("%s matrices stay dense, %s: %s.", len(left), reason, quoted(left))
    if stacks := [name for name, shape in outline.layers.items() if len(shape) == 3]:
        log.warning("Stacked experts stay dense, since Transformers reads them itself: %s.", quoted(stacks))
    outline = replace(outline, transposed=outline.transposed - set(fitting))
    return replace(plan, outline=outline, packed={f"{name}.weight": format for name in fitting})


def matrices_to_pack(model: Any, plan: AdapterPlan) -> dict[str, Tensor]:
    """Return views of the dense matrices that the plan packs, as [out, in]."""
    layers = {name: model.get_submodule(name.removesuffix(".weight")) for name in plan.packed}
    return {
        name: x.weight.data if isinstance(x, nn.Linear) else x.weight.data.T for name, x in layers.items()
    }


def quantized(
    matrices: Mapping[str, Tensor], plan: AdapterPlan, base: SavedModel
) -> Iterator[tuple[str, Packed]]:
    """Yield the matrices packed, one at a time."""
    cache = QuantizedCache(base.fingerprint)
    for name, matrix in matrices.items():
        key = f"{name} in Transformers {transformers.__version__}"  # It may rearrange a tensor as it loads.
        packed = cache.packed(key, tuple(matrix.shape), plan.packed[name], partial(to_numpy, matrix))
        if not packed.is_finite():
            raise InputError(f"{base.path} has weights that are not finite, in `{name}`. Name a sound model.")
        yield name, packed
