"""RWKV-7's long rows in chunks give the numbers of whole rows."""

import pytest

from long_rows import CHUNK, PACKED, SHORT, assert_same_step, engine_for, step_on


def test_chunks_of_packed_and_padded_rows_train_and_score_as_whole_rows(backend):
    whole, chunked = engine_for(backend, None), engine_for(backend, CHUNK)
    expected = step_on(whole, [PACKED, SHORT])
    assert_same_step(step_on(chunked, [PACKED, SHORT]), expected)
    found = [chunked.evaluate(batch) for batch in (PACKED, SHORT)]
    assert [float(one.weight) for one in found] == [77, 21]
    loss = sum(float(one.mean) * float(one.weight) for one in found) / 98
    assert loss == pytest.approx(float(expected[0].loss), rel=1e-5)
