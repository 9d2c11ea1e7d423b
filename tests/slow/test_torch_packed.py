"""A packed base under Inductor itself, and under Lightning's strategies for several devices."""

import pytest
from numpy.testing import assert_allclose

from bases import FineTunes, save_published
from forks import PRELOADED, train_on_ranks
from support import random_batch
from torch_ranks import PACKED, losses_of, packed_engine, step_of

pytestmark = pytest.mark.slow

PRELOADED += ["unified_trainer_lightning.backend"]


def test_inductor_compiles_a_packed_block():
    model, step = PACKED["llama"].model_copy(update={"layers": 1}), step_of(random_batch())
    compiled, eager = (losses_of(packed_engine(model, jit_compile=jit), step) for jit in (True, False))
    assert compiled == pytest.approx(eager, rel=1e-4)


@pytest.mark.parametrize("strategy", ["data", "fsdp"])
def test_lightning_trains_on_two_devices_as_on_one(tmp_path, text, strategy):
    runs, base = FineTunes(tmp_path, text, "lightning"), save_published("llama", tmp_path / "base")
    settings = f"model.pretrained={base}", "model.lora.rank=2", "model.quantization.group_size=32"
    runs.train("one", *settings)
    train_on_ranks(runs.config("two", *settings, f"parallel={{devices: 2, strategy: {strategy}}}"))
    assert_allclose(runs.column("two"), runs.column("one"), rtol=1e-4)
