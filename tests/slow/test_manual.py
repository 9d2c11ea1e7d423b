"""The commands of the manual's pages that are too slow for every run of the tests."""

import shutil

import pytest

from doc_pages import SLOW, Reader

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("pages", SLOW, ids="+".join)
def test_the_commands_run_in_order(tmp_path, pages):
    from bases import save_base

    if "docs/quantization.md" in pages and not shutil.which("llama-results"):
        pytest.skip("needs llama.cpp's programs")
    save_base("llama", tmp_path / "base", max_position_embeddings=512, hidden_size=64, intermediate_size=64)
    Reader(tmp_path, tmp_path / "base").follow(*pages)
    assert (tmp_path / "runs" / SLOW[pages]).is_dir()
