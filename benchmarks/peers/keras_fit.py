"""Keras' `fit` on JAX: the same Llama from its own layers, compiled, with data in memory."""

import os
from typing import Any

import workload as w  # isort: skip (it sets the allocator up, so it comes first)

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import layers, ops

HEAD = w.WIDTH // w.HEADS
ANGLES = (np.arange(w.SEQ_LEN)[:, None, None] * 1e4 ** -(np.arange(0, HEAD, 2) / HEAD)).astype(np.float32)


def dense(size: int, x: Any) -> Any:
    return layers.Dense(size, use_bias=False, kernel_initializer=keras.initializers.RandomNormal(0, 0.02))(x)


def rope(x: Any) -> Any:
    (a, b), cos, sin = ops.split(x, 2, -1), np.cos(ANGLES), np.sin(ANGLES)
    return ops.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def block(x: Any) -> Any:
    h = layers.RMSNormalization()(x)
    q, k, v = (layers.Reshape((w.SEQ_LEN, w.HEADS, HEAD))(dense(w.WIDTH, h)) for _ in range(3))
    mixed = ops.dot_product_attention(rope(q), rope(k), v, is_causal=True)
    x = x + dense(w.WIDTH, layers.Reshape((w.SEQ_LEN, w.WIDTH))(mixed))
    h = layers.RMSNormalization()(x)
    return x + dense(w.WIDTH, ops.silu(dense(w.FFN, h)) * dense(w.FFN, h))


class Report(keras.callbacks.Callback):
    def on_train_begin(self, logs: Any = None) -> None:
        self.meter = w.Meter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (batch + 1) % w.LOG_INTERVAL == 0:
            self.meter.report(float(logs["loss"]))


ids = keras.Input((w.SEQ_LEN,), dtype="int32")
x = layers.Embedding(w.VOCAB, w.WIDTH)(ids)
for _ in range(w.LAYERS):
    x = block(x)
model = keras.Model(ids, dense(w.VOCAB, layers.RMSNormalization()(x)))
schedule = keras.optimizers.schedules.CosineDecay(0.0, w.STEPS, warmup_target=w.RATE, warmup_steps=w.WARMUP)
optimizer = keras.optimizers.AdamW(schedule, weight_decay=w.DECAY, global_clipnorm=w.CLIP)
optimizer.exclude_from_weight_decay(var_names=["scale"])
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=True)
rows = np.concatenate([rows for _, rows in w.batches()])
model.fit(rows[:, :-1], rows[:, 1:], batch_size=w.BATCH, shuffle=False, verbose=0, callbacks=[Report()])
