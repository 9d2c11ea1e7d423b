"""The setting that cuts long rows, and the layout of their chunks."""

import shutil

import numpy as np
import pytest

from long_rows import GROUPS
from objective_cases import replies_to
from support import FIXTURES
from unified_trainer import InputError, load_config
from unified_trainer.checkpoint.locate import config_to_continue
from unified_trainer.engine.long_rows import chunk_width
from unified_trainer.engine.targets import unshared
from unified_trainer.jobs.resolve.data import resolve_data_defaults
from unified_trainer.objectives.replies import ReplyBatcher, Row


@pytest.mark.parametrize(
    ("tokens", "limit", "width"),
    [(65536, 4096, 4096), (4097, 4096, 2064), (640, 256, 224), (23, 5, 5), (9, 16, 9)],
)
def test_chunks_are_few_and_alike(tokens, limit, width):
    assert chunk_width(tokens, limit) == width


def test_a_model_with_attention_refuses_chunks(text):
    values = {"output_dir": "run", "model": {"layers": 1, "width": 16, "heads": 2}, "data": {"train": text}}
    with pytest.raises(InputError, match=r"`training.chunk_length` is 64, but only RWKV-7 .* is llama"):
        load_config(values, "training.chunk_length=64")
    assert load_config(values, "training.chunk_length=64", "model.type=rwkv7").training.chunk_length == 64


def test_a_run_from_before_chunks_keeps_its_rows_whole_unless_told(tmp_path, text):
    folder = shutil.copytree(FIXTURES / "v1" / "rwkv7.run", tmp_path / "run")
    for overrides, expected in (((), None), (["training.chunk_length=8"], 8)):
        config = load_config(folder, f"data.train={text}", *overrides)
        assert resolve_data_defaults(config, config_to_continue(config)).training.chunk_length == expected


def test_unshared_rows_are_those_with_a_prompt_for_each_reply():
    rows = [Row(replies_to(*lengths)) for lengths in (*GROUPS, (5, 6))]
    [shared], [plain] = (ReplyBatcher(4, shares).batches(rows) for shares in (True, False))
    found, is_real = unshared(shared), plain["segment_ids"] > 0
    assert found.keys() == plain.keys()
    for name in ("labels", "token_weights"):
        np.testing.assert_array_equal(found[name], plain[name])
    for name in ("input_ids", "segment_ids", "position_ids"):
        np.testing.assert_array_equal(found[name][is_real], plain[name][is_real])
