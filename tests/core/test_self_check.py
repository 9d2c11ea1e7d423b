"""The cases of `doctor --check`, and its plain recurrence."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from golden import OPERATOR
from unified_trainer.data.order import Position
from unified_trainer.engine.targets import SHARED
from unified_trainer.jobs.data.opening import open_data
from unified_trainer.jobs.self_check import training
from unified_trainer.jobs.self_check.cases import CASES, MODELS, WKV7, Case, select
from unified_trainer.jobs.self_check.objectives import made_comparable
from unified_trainer.jobs.self_check.worker import compare
from unified_trainer.kernels import wkv7_reference
from unified_trainer.kernels.wkv7_reference import Wkv7Problem
from unified_trainer.models import FAMILIES


def test_the_cases_have_every_family_and_each_pair_of_options():
    trained = [case for case in CASES if case.model != WKV7]
    assert {MODELS[case.model]["type"] for case in trained if case.on_cpu} == set(FAMILIES)
    explicit = [case for case in trained if case.on_cpu and case.compiled != "auto"]
    options = {"precision": ("fp32", "bf16", "fp16"), "lora": (False, True), "compiled": (False, True)}
    for first, second in itertools.combinations(options, 2):
        found = {(getattr(case, first), getattr(case, second)) for case in explicit}
        assert found == set(itertools.product(options[first], options[second]))


@pytest.mark.parametrize("objective", ["dpo", "distill", "grpo"])
def test_each_objective_has_cases_in_both_widths_with_and_without_lora(objective):
    cases = [case for case in select(objective) if case.on_cpu]
    assert {case.precision for case in cases} == {"fp32", "bf16"}
    assert {case.lora for case in cases} == {False, True}


def test_a_pair_shares_its_prompt_but_not_in_the_reference(tmp_path):
    def shared_tokens(case):
        with made_comparable(case):
            feed = open_data(training.config_of(case, "auto", tmp_path)).feed
            [batch] = next(feed.step_batches(Position())).micro_batches
        return (batch["segment_ids"] == SHARED).sum(1).tolist()

    training.write_inputs(tmp_path)
    [case] = select("dpo llama bf16")
    assert shared_tokens(case)[0] > 512
    assert shared_tokens(case.reference) == [0, 0]


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.01])
def test_one_wrong_tensor_or_loss_is_a_difference(wrong):
    case, expected = (
        Case("llama", "fp32"),
        {"large": np.full(4, 50.0), "small": np.ones(4), "zero": np.zeros(4)},
    )
    assert compare(case, expected | {"zero": np.full(4, 1e-8)}, expected, 0.0).status == "ok"
    assert compare(case, expected | {"small": np.r_[1, 1, 1, wrong]}, expected, 0.0)[1:3] == (
        "DIFFERENT",
        "small",
    )
    assert compare(case, expected, expected, wrong - 1).status == "DIFFERENT"


def test_the_plain_recurrence_gives_the_official_outputs_and_gradients():
    inputs, no_reset = [OPERATOR[name] for name in "rwkvab"], np.zeros((1, 37), bool)
    found = wkv7_reference.solve(
        Wkv7Problem(inputs, OPERATOR["state0"], no_reset, OPERATOR["dy"], OPERATOR["dstate"])
    )
    names = ["y", "state", *(f"grad.{name}" for name in (*"rwkvab", "state0"))]
    for name, result in zip(names, found, strict=True):
        assert_allclose(
            result, OPERATOR[name], rtol=0, atol=1e-5 * np.abs(OPERATOR[name]).max(), err_msg=name
        )
