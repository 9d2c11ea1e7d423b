"""No row, group or statistic of a held-out split reaches training."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import TimeSeriesSplit
from sklearn.preprocessing import RobustScaler

from studies import QUICK, looms, row_of
from unified_trainer import InputError
from unified_trainer_lightning import DataConfig
from unified_trainer_lightning.experiments.dataset import read_dataset
from unified_trainer_lightning.experiments.folds import assign_folds, build_folds


def test_a_label_that_only_the_group_explains_is_at_chance_unless_groups_leak(lab):
    random = np.random.RandomState(0)
    group = np.repeat(np.arange(200), 5)
    table = pd.DataFrame(random.normal(size=(200, 3))[group] + random.normal(0, 0.01, (1000, 3)))
    table = table.assign(subject=group, y=random.randint(2, size=200)[group])
    model = [{"type": "sklearn.neighbors.KNeighborsClassifier", "name": "near", "n_neighbors": 1}]
    grouped = lab.run(model, table, data={"groups": ["subject"]})
    leaky = lab.run(model, table, "leaky", data={"drop": ["subject"]})
    assert row_of(grouped, "near", "balanced_accuracy", regime="unseen_subject")["mean"] == pytest.approx(
        0.5, abs=0.1
    )
    assert row_of(leaky, "near", "balanced_accuracy")["mean"] > 0.9


def test_two_group_columns_give_the_cells_of_the_regimes(lab):
    table = pd.DataFrame(
        [(a, b, a + b / 2, (a + b) % 2) for a in range(8) for b in range(8)],
        columns=["subject", "item", "x", "y"],
    )
    lab.run(["dummy"], table, data={"groups": ["subject", "item"]})
    parts = pd.read_csv(lab.folder / "run" / "folds.csv")
    assert (parts.groupby(table.subject).part_0.nunique() == 1).all()
    assert (parts.groupby(table.item).part_1.nunique() == 1).all()
    new_a, new_b, both = "unseen_subject_seen_item", "seen_subject_unseen_item", "unseen_subject_unseen_item"
    cells = [
        [None, ("val", new_b), ("test", new_b)],
        [("val", new_a), ("val", both), ("test", new_b)],
        [("test", new_a), ("test", new_a), ("test", both)],
    ]
    for fold in range(4):
        role = {fold: 1, (fold + 1) % 4: 2}
        expected = {row: cells[role.get(a, 0)][role.get(b, 0)] for row, a, b in parts.to_numpy()}
        found = lab.predictions("dummy", fold=fold)
        assert found.row.is_unique
        assert {one.row: (one.eval_type, one.eval_regime) for one in found.itertuples()} == {
            row: cell for row, cell in expected.items() if cell
        }


def test_folds_are_stratified_within_a_higher_level(lab):
    table = pd.DataFrame(
        {"subject": np.arange(32), "site": np.arange(32) // 16, "y": np.arange(32) % 4 == 0, "x": 0.5}
    )
    lab.run(["dummy"], table, data={"groups": ["subject"], "within": "site"})
    parts = pd.read_csv(lab.folder / "run" / "folds.csv").part_0
    assert table.groupby([parts, "site"]).y.agg(["sum", "size"]).to_numpy().tolist() == [[1, 4]] * 8


@pytest.mark.parametrize("refit", [False, True])
def test_a_benchmarks_split_gives_what_scikit_learn_does_by_hand(lab, refit):
    table = looms().rename(columns={"is_wide": "y"}).assign(part=["Train", "train", "dev", "TEST"] * 24)
    table.loc[::7, "weight"] = np.nan
    lab.run(["logistic"], table, data={"features": ["width", "weight"], "split_column": "part"}, refit=refit)
    found = lab.predictions("logistic")
    for split, rows in (("val", table.part == "dev"), ("test", table.part == "TEST")):
        fitted = table.part.isin(["Train", "train", *["dev"] * (refit and split == "test")])
        x = table[["width", "weight"]].fillna(table.weight[fitted].median())
        x = np.c_[RobustScaler().fit(x[fitted]).transform(x), table.weight.isna()]
        expected = LogisticRegression(class_weight="balanced").fit(x[fitted], table.y[fitted])
        own = found[found.eval_type == split]
        assert own.row.tolist() == np.flatnonzero(rows).tolist()
        assert own.prediction_prob.to_numpy() == pytest.approx(
            expected.predict_proba(x[rows])[:, 1], abs=1e-3
        )


def test_nothing_of_the_test_rows_changes_a_model_or_its_choice(lab):
    table = looms().rename(columns={"cloth": "y"}).assign(part=["train", "train", "val", "test"] * 24)
    table["note"] = [f"a {one} cloth number {at}" for at, one in enumerate(table.y)]
    spoiled, test = table.copy(), table.part == "test"
    spoiled.loc[test, ["width", "weaver", "note"]] = 1e4, "new", "all other words here"
    spoiled.loc[test, "y"] = np.roll(table.y[test], 1)
    models = [
        QUICK | {"search": {"learning_rate": [1e-4, 0.03]}},
        {"type": "logistic", "search": {"C": [1e-4, 1.0]}, "pca_explained_variance_ratio_threshold": 0.9},
    ]
    for name, own in (("a", table), ("b", spoiled)):
        lab.run(models, own, name, {"split_column": "part", "types": {"note": "text"}})
    for model, best in (("mlp", "0.03"), ("logistic", "1.0")):
        first, second = (lab.predictions(model, name).query("eval_type == 'val'") for name in "ab")
        assert first.equals(second)
        assert best in (lab.unit(model, "b") / "result.json").read_text()


@pytest.mark.parametrize(
    ("change", "data", "message"),
    [
        (
            {"weaver": ["a", "b", "c"] * 32},
            {"groups": "weaver"},
            "only 3 groups in `weaver`, too few for 4 folds",
        ),
        ({"weaver": ["a", "", "c"] * 32}, {"groups": "weaver"}, r"line 3: `weaver` is empty"),
        (
            {"y": ["rare", *["a"] * 48, *["b"] * 47]},
            {},
            "class `rare` is absent from the training rows of fold",
        ),
        ({}, {"target": "cloths"}, "no column `cloths`.*`cloth`"),
        ({}, {"target": "cloths", "groups": "weaver"}, "no column `cloths`.*Did you mean `cloth`"),
        ({"y": 1}, {}, "has 1 distinct values"),
        ({"part": [0, 1] * 48}, {"fold_column": "part"}, "has 2 distinct values, but it needs 3"),
        ({"part": ["train", "held"] * 48}, {"split_column": "part"}, "has `held`"),
        ({}, {"fold_index": 4}, "the folds are 0 to 3"),
    ],
)
def test_a_table_that_cannot_be_cut(lab, change, data, message):
    with pytest.raises(InputError, match=message):
        lab.run(["dummy"], looms().assign(y=looms().cloth).assign(**change), data=data)
    assert not (lab.folder / "run").exists()


def test_what_is_left_out_or_undefined_is_said(lab, caplog):
    table = looms()[["width", "weaver"]].assign(
        y=["a", "b"] * 48, code=[f"k{at}" for at in range(96)], serial=np.arange(96)
    )
    table.loc[:2, "y"], table.loc[[5, 6], "y"] = "rare", ["", "NA"]
    rows = lab.run(["dummy"], table)
    assert "missing in 2 rows, which are left out. The first is" in caplog.text and "line 7" in caplog.text
    assert "`code` looks like an id" in caplog.text and "`serial` looks like an id" in caplog.text
    assert "`rare` is absent from the test rows" in caplog.text and "undefined" in caplog.text
    assert row_of(rows, "dummy", "auroc")["values"].count(None) == 1
    assert sum(row_of(rows, "dummy", "auroc")["rows"]) == 94


@pytest.mark.parametrize(("refit", "regime"), [(False, "unseen_weaver"), (True, "seen_weaver")])
def test_a_refit_has_seen_the_groups_of_given_validation_rows(lab, refit, regime):
    table = looms().assign(y=looms().cloth, part=["train", "train", "val", "test"] * 24)
    table["weaver"] = ["a", "b", "c", "c"] * 24
    lab.run(["dummy"], table, data={"groups": "weaver", "split_column": "part"}, refit=refit)
    found = lab.predictions("dummy").groupby("eval_type").eval_regime.agg(set)
    assert found.to_dict() == {"val": {"unseen_weaver"}, "test": {regime}}


def test_a_quantity_that_is_no_feature_is_stratified_by_its_deciles(lab):
    table = looms(120).assign(y=[0, 1] * 60, age=np.random.RandomState(0).permutation(120) + 0.5)
    lab.run(["dummy"], table, data={"features": "width", "stratify": "age", "fold_index": 0})
    parts = pd.read_csv(lab.folder / "run" / "folds.csv").part_0
    assert (pd.crosstab(table.age // 12, parts) == 3).all(axis=None)


def forward_folds(table, **settings):
    config = DataConfig(target="y", time_column="when", **settings)
    dataset = read_dataset(config, table)
    return build_folds(dataset, config, assign_folds(dataset, config, 0), refit=False)


@pytest.mark.parametrize("refit", [False, True])
def test_folds_in_time_are_those_of_scikit_learn(lab, refit):
    table = looms(60)[["width"]].assign(y=looms(60).price)
    table["when"] = pd.date_range("2023-12-01", periods=60).strftime("%d/%m/%Y")
    shuffled = table.sample(frac=1, random_state=0)
    lab.run(["linear"], shuffled, data={"time_column": "when"}, refit=refit)
    steps = list(TimeSeriesSplit(5).split(table))
    for fold in range(4):
        (train, val), (both, test) = steps[fold : fold + 2]
        found = lab.predictions("linear", fold=fold)
        found = found.set_axis(shuffled.index[found.row]).sort_index()
        assert found.eval_type.to_dict() == dict.fromkeys(val, "val") | dict.fromkeys(test, "test")
        fitted = table.iloc[both if refit else train]
        expected = LinearRegression().fit(fitted[["width"]], fitted.y).predict(table.loc[test, ["width"]])
        assert found.prediction[test].to_numpy() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_equal_times_never_straddle(seed):
    random = np.random.default_rng(seed)
    when = random.permutation(np.repeat(np.arange(6 + seed) * 0.5, random.choice([1, 2, 40], 6 + seed)))
    splits = forward_folds(
        pd.DataFrame(random.normal(size=(len(when), 2)), columns=["x", "y"]).assign(when=when)
    )
    assert len(splits) == 4 and when[splits[-1].test].max() == when.max()
    for split in splits:
        train, val, test = when[split.train], when[split.val], when[split.test]
        assert train.max() < val.min() and val.max() < test.min()
        assert len(train) + len(val) + len(test) == (when <= test.max()).sum()


def test_groups_stay_apart_in_time_too():
    when, shop = np.divmod(np.arange(240), 8)
    table = pd.DataFrame({"when": when, "shop": shop, "x": looms(240).width, "y": looms(240).price})
    for split in forward_folds(table, groups="shop"):
        train, val, test = split.train, split.val, split.test
        assert when[train].max() < when[val].min() and when[val].max() < when[test].min()
        assert sorted(name for rows in (train, val, test) for name in set(shop[rows])) == list(range(8))
        assert set(split.regimes[[*val, *test]]) == {"unseen_shop"}


@pytest.mark.parametrize(
    ("when", "settings", "message"),
    [
        (range(96), {"fold_column": "weaver"}, "`data.fold_column` and `data.time_column` are both set"),
        (range(96), {"split_column": "weaver"}, "`data.split_column` and `data.time_column` are both set"),
        (range(96), {"stratify": "weaver"}, "`data.stratify` has no effect"),
        (range(96), {"split_seed": 1}, "`data.split_seed` has no effect"),
        (range(96), {"types": {"when": "category"}}, "`data.time_column` is `when`, a category"),
        (np.arange(96) % 5, {}, "has 5 distinct times, but 4 folds need 6. Lower `data.n_folds`"),
        ([None, *range(95)], {}, "at index 0: `when` is empty, but `data.time_column` needs it"),
        (
            ["spring", "fall"] * 48,
            {},
            "at index 0: `when` is 'spring', but `data.time_column` needs dates or",
        ),
    ],
)
def test_a_time_column_that_cannot_serve(when, settings, message):
    with pytest.raises(InputError, match=message):
        forward_folds(looms().assign(y=looms().cloth, when=when), **settings)
