"""From a table to a cross-validated comparison of neural and classical models."""

import logging

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

log = logging.getLogger("unified_trainer.experiments")
