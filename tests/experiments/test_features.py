"""No constant, unit or row number upsets a model, and a feature that gives the target away is named."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import RobustScaler

from saved_tables import save
from studies import QUICK, row_of
from unified_trainer_lightning import DataConfig, ModelML, predict, run_experiment
from unified_trainer_lightning.experiments.dataset import read_dataset
from unified_trainer_lightning.experiments.features import fit_features, transform_features
from unified_trainer_lightning.experiments.leaks import find_leaks

SCALERS = ["robust", "standard", "min_max"]


def matrix(table, training_rows, kind="number", **settings):
    kinds, model = dict.fromkeys(table, kind), ModelML("linear", **settings)
    return transform_features(table, fit_features(table[:training_rows], kinds, model)).astype(float)


def worst_prediction(x, random):
    """Return the largest prediction of least squares on the first 100 rows, for noise of deviation 1."""
    return abs(LinearRegression().fit(x[:100], random.normal(size=100)).predict(x)).max()


def dataset_of(table, **settings):
    return read_dataset(DataConfig(target="y", **settings), table)


def test_timestamps_that_are_nearly_all_at_one_hour(lab):
    when = pd.Series(pd.date_range("1980-01-01 16:00", periods=300, freq="47D"))
    when[100] -= pd.Timedelta(hours=3)
    table = pd.DataFrame({"when": when, "y": np.random.default_rng(0).normal(size=300)})
    assert row_of(lab.run(["linear"], table), "linear", "rmse")["values"] == pytest.approx([1] * 4, abs=0.3)


@pytest.mark.parametrize("scaler", SCALERS)
def test_no_nearly_constant_number_makes_a_prediction_explode(scaler):
    random = np.random.default_rng(0)
    for _ in range(60):
        level, noise = random.choice([0, 0.3, -7e5]), random.choice([0, 1e-16, 1e-12, 1e-8, 1e-4])
        x = level + noise * random.normal(size=150)
        x[: random.choice([0, 1, 2, 10])] += random.choice([1e-6, 1, 1e6])
        x[-1] += random.choice([-1e9, 1])
        found = matrix(
            pd.DataFrame({"x": x, "other": random.normal(size=150)}), 100, normalization_type=scaler
        )
        assert abs(found).max() < 200 and worst_prediction(found, random) < 12


@pytest.mark.parametrize("step", [47, 7, 1, 365.2425, 365, 0.5, 1 / 24, 1 / 1440])
def test_no_regular_date_makes_a_prediction_explode(step):
    random = np.random.default_rng(0)
    for seconds in (0, 0.01, 30, 600):
        days = 3652 + 16 / 24 + step * np.arange(150) + seconds / 86_400 * random.random(150)
        days[[random.integers(150), -2, -1]] += 0.3, 0.125, 400
        assert worst_prediction(matrix(pd.DataFrame({"day": days}), 100, "date"), random) < 20


@pytest.mark.parametrize("seed", range(2))
def test_a_gap_among_collinear_features_makes_no_prediction_explode(lab, seed):
    random = np.random.default_rng(seed)
    kg, shares = random.uniform(50, 100, 300).round(1), random.dirichlet([3] * 3, 300).round(3)
    table = pd.DataFrame(shares, columns=["sand", "silt", "clay"]).assign(kg=kg, lb=(kg * 2.20462).round(2))
    table["y"] = kg / 15 + random.normal(size=300)
    table.loc[5, "lb"] = table.loc[[6, 7], "silt"] = np.nan
    assert max(row_of(lab.run(["linear"], table), "linear", "rmse")["values"]) < 1.5
    new = table.assign(kg=table.kg.mask(table.index < 150), sand=table.sand.mask(table.index >= 150))
    assert abs(predict(lab.folder / "run", new).prediction - table.y).max() < 6


def test_a_signal_in_the_difference_of_collinear_features_is_learnt(lab):
    random = np.random.default_rng(0)
    start, length = random.uniform(0, 1e4, 300), random.uniform(1, 10, 300)
    table = pd.DataFrame({"start": start, "end": start + length, "y": length})
    assert row_of(lab.run(["linear"], table), "linear", "r2")["mean"] > 0.999


def test_a_neural_model_survives_nearly_constant_features(lab):
    random = np.random.default_rng(0)
    table = pd.DataFrame(1 + random.normal(size=(120, 4)) * [0, 1e-15, 1e-9, 1e-4]).assign(
        y=random.normal(size=120)
    )
    table.iloc[::17, :4] = 5
    assert row_of(lab.one_fold([QUICK], table=table), "mlp", "rmse")["mean"] < 2


def test_a_long_tail_is_scaled_as_by_scikit_learn_and_a_typing_error_spares_the_other_rows():
    table = pd.DataFrame(np.random.default_rng(0).lognormal(0, [0.1, 1, 1.5], (400, 3)))
    expected = RobustScaler().fit(table[:300]).transform(table)
    assert matrix(table, 300) == pytest.approx(expected, rel=1e-6)
    table.loc[table[0][:300].idxmax(), 0] = 99_999
    is_right = np.isclose(matrix(table, 300), expected)
    assert (~is_right).sum() == 1


@pytest.mark.parametrize("scaler", SCALERS)
def test_a_unit_changes_no_feature(scaler):
    random = np.random.default_rng(0)
    x = random.normal(size=(150, 5))
    x[:, 1], x[:, 2], x[::9, 3], x[3, 4] = (x[:, 1] - 1).clip(0), 0.7, np.nan, 1e5
    expected = matrix(pd.DataFrame(x), 100, normalization_type=scaler)
    for _ in range(10):
        unit = 10 ** random.uniform(-20, 20, 5)
        found = matrix(pd.DataFrame((x + random.choice([0, 273.15])) * unit), 100, normalization_type=scaler)
        assert found == pytest.approx(expected, abs=1e-5)


def sorted_noise(random, rows=600):
    return pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"]).assign(
        y=np.arange(rows) * 2 // rows
    )


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet", "jsonl"])
def test_noise_scores_at_chance_in_a_sorted_and_filtered_table(lab, suffix):
    table = sorted_noise(np.random.default_rng(0)).assign(line=np.arange(600) + 2).query("a > 0")
    path = save(table, lab.folder / f"saved.{suffix}", index=True)
    rows = lab.run(["logistic"], table, data={"path": str(path), "fold_index": 0})
    assert row_of(rows, "logistic", "accuracy")["mean"] == pytest.approx(0.5, abs=0.15)
    assert list(read_dataset(DataConfig(str(path), "y")).kinds) == ["a", "b"]


@pytest.mark.parametrize("seed", range(3))
def test_row_numbers_are_no_feature_however_the_rows_are_filtered_and_ordered(seed):
    random = np.random.default_rng(seed)
    for share, start in ((1, 1), (0.9, 0), (0.5, 50_000), (0.1, 1000), (0.01, 0)):
        table = sorted_noise(random, int(200 / share)).assign(k=lambda own, start=start: own.index + start)
        for kept in (table.sample(200, random_state=seed).sort_index(), table[::3][:: 1 + len(table) // 600]):
            if start and kept.k.diff().nunique() == 1:
                continue  # Even steps from far above 0 are a scale, such as wavelengths.
            for rows in (kept, kept[::-1], kept.sort_values("a"), kept.assign(y=kept.k**0.5)):
                assert list(dataset_of(rows).kinds) == ["a", "b"], (share, start)
    joined = sorted_noise(random, 200).assign(k=[*range(100), *range(60), *range(80, 120)])
    assert list(dataset_of(joined).kinds) == ["a", "b"]


def test_repeated_row_numbers_and_those_of_a_table_sorted_twice_are_no_feature(lab):
    table = sorted_noise(np.random.default_rng(0), 3000).assign(k=range(3000))
    some, sparse = table[1300:1700], table.sample(200, random_state=0).sort_index()
    for rows in (
        pd.concat([some, some.sample(40, random_state=0)]),
        sparse.assign(y=sparse.k // 750 % 2),
        sparse.assign(y=sparse.y.mask(np.arange(200) == 30, 1)),
        some.assign(patient_id=some.k // 3).drop(columns="k"),
    ):
        assert list(dataset_of(rows).kinds) == ["a", "b"]
    [note] = run_experiment(lab.config(["dummy"], some, data={"fold_index": 0})).notes
    assert note.startswith("Left out as ids or row numbers: `k`.")


@pytest.mark.parametrize("name", ["serum NO", "base_line", "price_index"])
def test_a_measurement_whose_name_ends_like_a_count_stays(name):
    random = np.random.default_rng(0)
    table = pd.DataFrame({name: random.choice(9000, 80, replace=False), "y": random.normal(size=80)})
    assert list(dataset_of(table).kinds) == [name]


@pytest.mark.parametrize("seed", range(3))
def test_a_measurement_by_which_the_table_is_sorted_stays(seed):
    random = np.random.default_rng(seed)
    for values in (
        random.normal(size=200),
        random.integers(18, 90, 200),
        random.integers(0, 1000, 200),
        random.normal(4000, 800, 200).round(),
        random.normal(50_000, 15_000, 200).round(),
        1_700_000_000 + 3600 * np.arange(200),
    ):
        x = np.sort(values)
        for y in (x > np.median(x), x + random.normal(0, x.std(), 200)):
            assert list(dataset_of(pd.DataFrame({"x": x, "y": y})).kinds) == ["x"]
    hours = pd.DataFrame({"hour": np.arange(240) % 24, "y": random.integers(2, size=240)})
    assert list(dataset_of(hours).kinds) == ["hour"]


@pytest.mark.parametrize("classes", [2, 5, 0])
def test_features_that_give_the_target_away_are_named(classes):
    random = np.random.default_rng(0)
    wave = random.uniform(0, 10, 400)
    level = np.sin(wave) if not classes else (wave // 2 % classes).astype(int)
    names = pd.Series(pd.cut(level, classes or 16, labels=False)).map("level{}".format)
    honest = {
        "noise": random.normal(size=400),
        "helpful": level + random.normal(0, 0.7 * level.std(), 400),
        "code": [f"c{at}" for at in range(400)],
        "chatter": [f"just some words {at} {at % 7}" for at in range(400)],
        "constant": 1,
    }
    leaks = {"wave": wave, "name": names, "note": names + [f" was seen on visit {at}" for at in range(400)]}
    dataset = dataset_of(pd.DataFrame(honest | leaks | {"y": level}), types={"code": "category"})
    assert [sentence.split("`")[1] for sentence in find_leaks(dataset)] == list(leaks)


def test_gaps_can_give_the_target_away_but_neither_a_rare_class_nor_a_group_raises_an_alarm():
    random = np.random.default_rng(0)
    rare, subject = np.arange(1000) < 15, np.arange(1000) // 20
    table = pd.DataFrame(
        {"y": rare, "paid": np.where(rare, 1.5, np.nan), "town": random.choice(["a", "b"], 1000)}
    )
    [sentence] = find_leaks(dataset_of(table))
    assert "`paid` alone" in sentence and "balanced accuracy of 1.000" in sentence
    table = pd.DataFrame({"y": subject % 2, "height": random.normal(size=50)[subject], "subject": subject})
    assert find_leaks(dataset_of(table, groups="subject")) == []
    assert len(find_leaks(dataset_of(table, drop="subject"))) == 1
