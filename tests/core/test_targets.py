"""The shapes in which a batch reaches an accelerator."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unified_trainer.data.packing.bins import Segment, collate_rows, pack_tightly
from unified_trainer.engine.targets import bucketed, unpacked


def packed(lengths, seq_len):
    documents = [Segment(np.arange(length + 1) + index) for index, length in enumerate(lengths)]
    rows = [[documents[index] for index in row] for row in pack_tightly(lengths, seq_len)]
    return collate_rows(rows, len(rows), seq_len, isolated=True)


def test_rows_of_every_length_fall_into_eight_lengths_and_keep_their_targets():
    batches = [bucketed(packed([length], 1000)) for length in range(1, 1001)]
    assert len({batch["labels"].shape for batch in batches}) == 8
    assert len({(batch["labels"].shape, batch["targets"].shape) for batch in batches}) <= 24
    assert [(batch["targets"] != -100).sum() for batch in batches] == list(range(1, 1001))


@given(st.lists(st.integers(1, 300), min_size=1, max_size=40), st.booleans())
def test_unpacking_gives_each_document_a_row(lengths, on_cpu):
    batches = unpacked(packed(lengths, 300), on_cpu=on_cpu)
    rows = [row[row != -100].tolist() for batch in batches for row in batch["labels"]]
    expected = [list(range(index + 1, index + 1 + length)) for index, length in enumerate(lengths)]
    assert sorted(filter(None, rows)) == sorted(expected)


def test_an_accelerator_unpacks_into_few_passes_with_bounded_padding():
    random, widths = np.random.RandomState(0), set()
    for _ in range(20):
        batch = packed(random.lognormal(5, 0.8, 40).clip(1, 1024).astype(int).tolist(), 1024)
        passes = [rows["labels"] for rows in unpacked(batch, on_cpu=False)]
        assert len(passes) <= 5 and len(unpacked(batch)) > 2 * len(passes)
        assert sum(labels.size for labels in passes) < 2 * batch["labels"].size
        widths |= {labels.shape[1] for labels in passes}
    assert widths <= {32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024}
