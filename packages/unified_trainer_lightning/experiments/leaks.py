"""Finds features that give the target away."""

import numpy as np
import pandas as pd

from unified_trainer_lightning.experiments.study import Study


def telltale_features(study: Study) -> list[str]:
    """Return a sentence for each feature that alone predicts the target almost perfectly."""
    found = []
    for name, kind in study.kinds.items():
        values = study.table[name]
        bins = (
            pd.factorize(values)[0]
            if kind in ("category", "text")
            else values.rank().fillna(-99) * 32 // len(values)
        )
        bins, y = np.asarray(bins), pd.Series(study.y)
        guess = pd.Series(bins[1::2]).map(y[::2].groupby(bins[::2]).median()).fillna(y.median()).to_numpy()
        if ((guess - study.y[1::2]) ** 2).mean() < 0.02 * y.var():
            found.append(f"The feature `{name}` alone predicts the target almost perfectly.")
    return found
