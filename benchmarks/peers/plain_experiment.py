"""`examples/penguins.yaml` as a script, with stock Lightning and scikit-learn: PEER TABLE FOLDER"""

import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import joblib
import lightning
import numpy as np
import pandas as pd
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from sklearn import metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, RobustScaler
from sklearn.utils.class_weight import compute_sample_weight
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

FOLDS = 4


class Mlp(lightning.LightningModule):
    def __init__(self, inputs: int, weights: list[float]) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        layers = nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        self.net = nn.Sequential(*layers, nn.Linear(128, len(weights)))
        self.loss = nn.CrossEntropyLoss(torch.tensor(weights))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.log("train_loss", loss := self.loss(self.net(batch[0]), batch[1]), on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-4, fused=True)


def fit_mlp(x: Any, train: Any, val: Any, place: Path) -> Any:
    best = ModelCheckpoint(place, monitor="val_loss")
    trainer = lightning.Trainer(
        max_epochs=100,
        gradient_clip_val=1.0,
        callbacks=[best, EarlyStopping("val_loss", patience=10)],
        logger=CSVLogger(place),
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = [TensorDataset(torch.tensor(x[own]), torch.tensor(y[own])) for own in (train, val)]
    model = Mlp(x.shape[1], (len(train) / np.bincount(y[train])).tolist())
    trainer.fit(model, DataLoader(rows[0], 32, shuffle=True), DataLoader(rows[1], len(val)))
    curves.append(pd.read_csv(Path(trainer.log_dir, "metrics.csv")).groupby("epoch").mean())
    net = Mlp.load_from_checkpoint(best.best_model_path).net
    return lambda rows: net(torch.tensor(rows)).double().softmax(1).detach().numpy()


def scores(true: Any, chances: Any) -> dict[str, float]:
    said = chances.argmax(1)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(true, said, average="macro")
    return {
        "balanced_accuracy": metrics.balanced_accuracy_score(true, said),
        "accuracy": metrics.accuracy_score(true, said),
        "auroc": metrics.roc_auc_score(true, chances, multi_class="ovr"),
        "loss": metrics.log_loss(true, chances),
        **{"precision": precision, "recall": recall, "f1": f1},
    }


warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
lightning.seed_everything(42, verbose=False)
torch.set_num_threads(1)  # Faster, for a model of this size
table, folder = pd.read_csv(sys.argv[1]), Path(sys.argv[2])
y, classes = pd.factorize(table.pop("species"), sort=True)
parts = [test for _, test in StratifiedKFold(FOLDS, shuffle=True, random_state=42).split(table, y)]
results, curves, pooled = [], [], {}
for fold in range(FOLDS):
    val, test = parts[fold], parts[(fold + 1) % FOLDS]
    train = np.setdiff1d(np.arange(len(y)), np.r_[val, test])
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), RobustScaler())
    features = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    x = features.fit(table.iloc[train]).transform(table).astype(np.float32)
    (place := folder / str(fold)).mkdir(parents=True)
    models = {"logistic": LogisticRegression(max_iter=1000), "random_forest": RandomForestClassifier()}
    for model in models.values():
        model.fit(x[train], y[train], sample_weight=compute_sample_weight("balanced", y[train]))
    joblib.dump([features, models], place / "models.joblib")
    predictors = {name: model.predict_proba for name, model in models.items()}
    for name, predictor in {"mlp": fit_mlp(x, train, val, place), **predictors}.items():
        for split, rows in (("val", val), ("test", test)):
            chances = pd.DataFrame(predictor(x[rows]), rows, classes)
            chances.assign(label=y[rows]).to_csv(place / f"{name}-{split}.csv")
            results.append({"model": name, "split": split, **scores(y[rows], chances.to_numpy())})
        pooled[name] = pd.concat([pooled.get(name), chances])

summary = pd.DataFrame(results).groupby(["split", "model"]).agg(["mean", "sem"])
(folder / "results.json").write_text(json.dumps(results))
print(summary.to_string())
figures = {name: Figure((12, 3.8), layout="constrained") for name in ("confusion", "roc")}
for at, chances in enumerate(pooled.values(), 1):
    true, axes = y[chances.index], [figure.add_subplot(1, 3, at) for figure in figures.values()]
    confusion = metrics.confusion_matrix(true, chances.to_numpy().argmax(1))
    axes[0].imshow(confusion)
    for (row, column), count in np.ndenumerate(confusion):
        axes[0].text(column, row, count)
    for one, name in enumerate(classes):
        axes[1].plot(*metrics.roc_curve(true == one, chances[name])[:2], label=name)
    axes[1].legend()
figures["curves"] = Figure((4, 3.8), layout="constrained")
figures["curves"].add_subplot().plot(pd.concat(curves, axis=1)[["train_loss", "val_loss"]].to_numpy())
for name, figure in figures.items():
    figure.savefig(folder / f"{name}.png", dpi=120)
