import numpy as np
from sklearn.datasets import load_digits


def digits() -> dict[str, np.ndarray]:
    data = load_digits()
    return {"image": data.images.astype(np.float32) / 16, "label": data.target}
