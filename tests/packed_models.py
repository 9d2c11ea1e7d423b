"""Random packed matrices, and engines that hold them, beside dense twins with the same weights."""

from dataclasses import replace

import numpy as np

from support import lively_weights
from unified_trainer.config.schema import TrainingConfig
from unified_trainer.engine.recipe import INFERENCE, Recipe
from unified_trainer.model_io.restore import write_model
from unified_trainer.models.packed import MXFP4_TABLE, Packed, PackedFormat, pack_codes
from unified_trainer.plugins.backends import find_backend

FORMATS = {
    "4 bits": PackedFormat(4, 32, "bfloat16"),
    "8 bits": PackedFormat(8, 32, "float16"),
    "6 bits": PackedFormat(6, 16, "float32"),
    "5 bits": PackedFormat(5, 32, "float16"),
    "3 bits": PackedFormat(3, 32, "bfloat16"),
    "2 bits": PackedFormat(2, 16, "float32"),
    "mxfp4": PackedFormat(4, 32, "bfloat16", MXFP4_TABLE),
    "table of 16": PackedFormat(4, 32, "float32", tuple(np.sin(np.arange(16, dtype=np.float32)).tolist())),
    "table of 256": PackedFormat(8, 32, "float32", tuple(np.sin(np.arange(256, dtype=np.float32)).tolist())),
}
"""Every width of a code, type of a scale and kind of decoder."""


def random_packed(format, shape, seed=0):
    """The weights are about as large as `lively_weights`. Every type holds the scales exactly."""
    random, top = np.random.RandomState(seed), (1 << format.bits) - 1
    groups = (*shape[:-1], shape[-1] // format.group_size)
    spread = max(format.table) if format.table else top / 2
    factors = [1] if format.table == MXFP4_TABLE else [1, 1.25, -1.5]
    scales = 2.0 ** (np.round(np.log2(0.3 / spread)) - random.randint(2, size=groups))
    scales = (scales * random.choice(factors, groups)).astype(np.float32)
    codes = random.randint(top + 1, size=shape).astype(np.uint8)
    return Packed.of(format, pack_codes(codes, format.bits), scales, -scales * ((top + 1) // 2))


def packed_twins(backend, model, formats=None, **settings):
    """Return an engine in which all frozen matrices are packed, in `formats` by turns, and a dense one.

    `settings` are those of `training`. All that trains is random.
    """
    formats, plan = list(formats or FORMATS.values()), model.adapter_plan()
    weights = lively_weights(model)
    matrices = [one for one in model.parameters() if one.role and not (plan and one.name in plan.whole)]
    packed = {
        one.name: random_packed(formats[index % len(formats)], one.shape, index)
        for index, one in enumerate(one for one in matrices if formats[0].fits(one.shape[-1]))
    }
    random = np.random.RandomState(5)
    for one in plan.parameters() if plan else ():
        weights.setdefault(one.name, random.normal(0, 0.2, one.shape).astype(np.float32))
    training, engines = TrainingConfig(**{"precision": "fp32"} | settings), []
    for kept in ({name: one.format for name, one in packed.items()}, {}):
        recipe = replace(Recipe.create(model.trained(kept), INFERENCE[0], training), packed=kept)
        engines.append(find_backend(backend).load().build_engine(model, recipe))
        own = {name: one.rows if kept else one.decoded() for name, one in packed.items()}
        write_model(engines[-1], (weights | own).items())
    return engines
