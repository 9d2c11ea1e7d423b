"""Which rows count as never trained."""

import numpy as np

from unified_trainer.models.token_rows import untrained_rows


def test_rows_that_are_zero_equal_or_for_added_tokens_near_another():
    random = np.random.RandomState(0)
    matrix = random.normal(size=(5000, 64)).astype(np.float32)
    matrix[1], matrix[2] = 0, 1e-20
    matrix[3], matrix[4], matrix[5] = matrix[4999], -matrix[4998], matrix[4997]
    for row, distance in ((6, 0.02), (7, 0.02), (8, 0.1)):
        matrix[row] = matrix[4900 + row] + distance * random.normal(size=64)
    used = np.array([0, 1, 2, 3, 4, 6, 7, 8, 4998])
    assert untrained_rows(matrix, used, added=np.array([0, 5, 6, 8])) == {1, 2, 3, 6}
