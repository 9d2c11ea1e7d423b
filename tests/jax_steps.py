"""Traces a JAX engine's training step, to lower or compile it without running it."""

from dataclasses import replace

import numpy as np

from support import inference_recipe
from unified_trainer.engine.targets import with_documents
from unified_trainer_jax.backend import build_engine


def engine_for(model, precision="fp32", **settings):
    return build_engine(model, replace(inference_recipe(model), precision=precision, **settings))


def trace_step(engine, batch):
    batch = with_documents(batch, engine._architecture)
    control = np.zeros(4, np.uint32)
    return engine._step.trace(engine.tensors, engine.counters, engine.buffers, batch, control)


def temporary_bytes(traced):
    """Return the bytes that a compiled function needs beside its arguments, with XLA's optimisations on."""
    options = {"xla_backend_optimization_level": 3}
    return traced.lower().compile(options).memory_analysis().temp_size_in_bytes
