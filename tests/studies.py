"""Made-up tables, experiments on them, and modules as a user would write them."""

import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OutputCodeClassifier
from torch.utils.data import DataLoader, TensorDataset

from unified_trainer_lightning import register_datamodule, register_model, run_experiment

SEEN = []
"""What the modules below have noted."""
QUICK = {"type": "mlp", "max_epochs": 3, "width": 8, "learning_rate": 0.03}


def looms(rows=96, seed=0):
    """`cloth` follows from `width`, `price` is linear in both numbers, and `is_wide` is binary."""
    random = np.random.RandomState(seed)
    kind = np.arange(rows) % 3
    width, weight = (2 * kind + random.normal(size=rows)).round(2), random.normal(size=rows).round(2)
    return pd.DataFrame(
        {
            "weaver": [f"w{one}" for one in random.randint(12, size=rows)],
            "pattern": [f"p{one}" for one in random.randint(8, size=rows)],
            "width": width,
            "weight": weight,
            "cloth": np.array(["linen", "silk", "wool"])[kind],
            "is_wide": (kind == 2).astype(int),
            "price": (1000 + 300 * width - 200 * weight).round(1),
        }
    )


@dataclass
class Experiments:
    folder: Path

    def config(self, models, table=None, name="run", data=(), **settings):
        if table is not None or not (self.folder / "table.csv").exists():
            (looms() if table is None else table).to_csv(self.folder / "table.csv", index=False)
        own = {"target": "cloth", "features": ["width", "weight"]} if table is None else {"target": "y"}
        data = {"path": str(self.folder / "table.csv"), **own, **dict(data)}
        return {"output_dir": str(self.folder / name), "data": data, "models": models, **settings}

    def run(self, *arguments, **settings):
        return run_experiment(self.config(*arguments, **settings)).rows

    def one_fold(self, models, data=(), **settings):
        return self.run(models, data={"fold_index": 0, **dict(data)}, **settings)

    def unit(self, model, name="run", fold=0, seed=42):
        return self.folder / name / f"fold_index={fold}" / model / f"seed={seed}"

    def trial(self, *arguments, which="chosen", **settings):
        unit = self.unit(*arguments, **settings)
        return unit / json.loads((unit / "result.json").read_text())[which]

    def predictions(self, *arguments, **settings):
        path = self.unit(*arguments, **settings) / "trial_level_test_results.csv"
        return pd.read_csv(path)

    def epochs(self, *arguments, **settings):
        lines = (self.trial(*arguments, **settings) / "metrics.jsonl").read_text().splitlines()
        return [row for row in map(json.loads, lines) if "epoch" in row]


def row_of(rows, model, metric, split="test", regime="all"):
    wanted = {"model": model, "metric": metric, "split": split, "regime": regime}
    [row] = [row for row in rows if wanted.items() <= row.items()]
    return row


class Votes(OutputCodeClassifier):
    """It gives classes, but neither probabilities nor decisions."""

    def __init__(self):
        super().__init__(LogisticRegression(), code_size=4, random_state=0)


@register_model
class Probe(LightningModule):
    """With dropout, momentum and two schedulers. `STOP_AT` sends a signal in that step."""

    def __init__(self, n_features, n_outputs, loss, learning_rate, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(n_features, n_outputs))
        self.loss = loss

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        if (
            os.environ.get("STOP_AT") == str(self.global_step + 1)
            and self.global_rank == self.trainer.world_size - 1
        ):
            os.kill(os.getpid(), signal.SIGTERM)
        outputs = self(batch[0])
        matmul, trainer = torch.get_float32_matmul_precision(), self.trainer
        SEEN.append({"y": batch[1].tolist(), "dtype": outputs.dtype, "matmul": matmul, "trainer": trainer})
        return self.loss(outputs, batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.learning_rate, momentum=0.5)
        slowly = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return [optimizer], [
            {"scheduler": slowly, "interval": "step"},
            {"scheduler": plateau, "monitor": "loss/val_all"},
        ]


@register_model
class Scripted(LightningModule):
    """For a feature that is the sign of the class. After epoch n, its logit is scale x sign + shift."""

    def __init__(self, script):
        super().__init__()
        self.script, self.unused = script, torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("line", torch.zeros(2))

    def predict_step(self, batch):
        return self.line[0] * batch[0][:, 0].sign() + self.line[1]

    def training_step(self, batch):
        self.line.copy_(torch.tensor(self.script[self.current_epoch]))
        return self.unused * 0

    def validation_step(self, batch):
        self.log("own", self.line[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


@register_model
class Habitual(LightningModule):
    """With a late layer, callbacks of its own, and a `predict_step` that ends in the method `ending`."""

    def __init__(self, n_features, n_outputs, loss, ending=None):
        super().__init__()
        self.shape, self.loss, self.ending = (n_features, n_outputs), loss, ending

    def configure_model(self):
        self.net = torch.nn.Linear(*self.shape)

    def configure_callbacks(self):
        return [EarlyStopping("own"), ModelCheckpoint()]

    def training_step(self, batch):
        return self.loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("own", self.training_step(batch))

    def predict_step(self, batch):
        logits = self.net(batch[0])
        if self.ending == "sigmoid":
            return logits[:, 1].sigmoid()
        return logits if self.ending is None else getattr(logits, self.ending)(1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@register_datamodule
class Shuffling(LightningDataModule):
    """It centres a column of the table by itself, and makes its own training loader."""

    def __init__(self, fold):
        super().__init__()
        self.fold, self.mean = fold, None

    def setup(self, stage):
        if stage == "fit":
            self.mean = float(self.fold.train.table["width"].mean())

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]

    def rows(self, part):
        x = np.stack([part.table["width"] - self.mean, part.x[:, 1]], 1)
        return TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(part.y))

    def train_dataloader(self):
        return DataLoader(self.rows(self.fold.train), self.fold.batch_size, shuffle=True)

    def val_dataloader(self):
        return self.fold.loader(self.rows(self.fold.val))

    def test_dataloader(self):
        return self.fold.loader(self.rows(self.fold.test))
