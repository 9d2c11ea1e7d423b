"""Traces a JAX engine's programs, to lower or compile them without running them, also for other devices."""

import os
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn
from numpy.testing import assert_allclose, assert_equal

from decoding import decoded_logits
from support import ROOT, inference_recipe, random_batch, run_python
from unified_trainer.engine.device import DeviceInfo
from unified_trainer.engine.protocol import WEIGHTS, Step, StepBatch
from unified_trainer.engine.targets import with_documents
from unified_trainer_jax import device
from unified_trainer_jax.backend import build_engine
from unified_trainer_jax.tensors import to_host

DEVICES = {"T4": 7.5, "A100": 8.0, "H100": 9.0, "RTX 5090": 12.0, "TPU": None}


def pretend(monkeypatch, name):
    """Answer our questions about the device, and JAX's, as that accelerator would. Return its platform."""
    capability = DEVICES[name]
    platform = "cuda" if capability else "tpu"
    monkeypatch.setattr(device, "device_info", lambda: DeviceInfo(platform, 2**34, name != "T4"))
    monkeypatch.setattr(device, "compute_capability", lambda: capability)
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", lambda least: capability >= float(least))
    return platform


def on_two_devices(code):
    """Run code, which may import the tests of engines, in a process with two CPU devices."""
    path = os.pathsep.join(
        map(str, (ROOT / "tests", ROOT / "tests" / "engines", os.getenv("PYTHONPATH", "")))
    )
    settings = {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    return run_python("-c", code, env=os.environ | settings)


def engine_for(model, precision="fp32", **settings):
    return build_engine(model, replace(inference_recipe(model), precision=precision, **settings))


def trace_step(engine, batch):
    batch = with_documents(batch, engine._architecture)
    control = np.zeros(4, np.uint32)
    return engine._step.trace(engine.tensors, engine.counters, engine.buffers, batch, control)


def record_programs(engine, monkeypatch, runs=True):
    """From now on, trace each new shape of call to the decoder's programs. Return the traces, by name.

    Unless it `runs` them, their results are zeros.
    """
    programs, traces, seen = engine._programs, {"embed": [], "run_block": [], "read_out": []}, set()

    def call(name, program, *arguments):
        leaves, structure = jax.tree.flatten(arguments)
        if (key := (name, structure, *(getattr(leaf, "shape", leaf) for leaf in leaves))) not in seen:
            seen.add(key)
            traces[name].append(program.trace(*arguments))
        if runs:
            return program(*arguments)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), program.eval_shape(*arguments))

    for name in traces:
        monkeypatch.setattr(programs, name, partial(call, name, getattr(programs, name)))
    return traces


def assert_decodes_as_it_trains(engine, single, ids):
    """Decode before and after a step. `single` is an engine for the same model, on one device."""

    def state():
        return jax.tree.map(to_host, (engine.tensors, engine.buffers, engine.counters))

    logits = []
    for number in (1, 2):
        before = state()
        logits.append(decoded_logits(engine, ids, 7))
        assert_equal(state(), before)
        for name, value in before[0][WEIGHTS].items():
            single.put(WEIGHTS, name, value)
        assert_allclose(logits[-1], single.logits(ids)[:, 7:], atol=1e-4)
        engine.step(Step(number, StepBatch([random_batch(2, 9)], 13.0), 0.1, [0]))
    assert np.abs(logits[1] - logits[0]).max() > 0.1


def temporary_bytes(traced):
    """Return the bytes that a compiled function needs beside its arguments, with XLA's optimisations on."""
    options = {"xla_backend_optimization_level": 3}
    return traced.lower().compile(options).memory_analysis().temp_size_in_bytes
