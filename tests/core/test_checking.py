"""The one check behind the arguments of every interface."""

import sys
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pytest

from unified_trainer.schema.checking import TYPE_ERROR, check_fields, check_value
from unified_trainer.schema.types import Flag, StrictCount, StrictLossScale, StrictPath, StrictRate
from unified_trainer.utils.errors import DataflowError, InputError


def test_numpys_numbers_come_back_as_pythons():
    count, rate = check_value("n", np.int64(3), StrictCount), check_value("p", np.float32(0.5), StrictRate)
    assert (count, type(count), rate, type(rate)) == (3, int, 0.5, float)
    assert check_value("n", sys.maxsize, StrictCount) == sys.maxsize
    assert check_value("n", None, StrictCount | None) is None


@pytest.mark.parametrize(
    ("annotation", "value", "wanted"),
    [
        *((StrictCount, value, "be a whole number") for value in (True, 1.0, "1", None)),
        (StrictCount | None, 0, "be greater than or equal to 1"),
        (StrictRate, "0.5", "be a number"),
        (StrictLossScale, True, "be a number"),
        (StrictRate, float("nan"), "be a finite number"),
        (StrictLossScale | Literal["dynamic"], "auto", "be a number, or be 'dynamic'"),
        (StrictPath, "", "be a path"),
        (Flag, 1, "be True or False"),
    ],
)
def test_a_message_has_the_name_the_value_and_what_is_wanted(annotation, value, wanted):
    with pytest.raises(DataflowError) as error:
        check_value("option", value, annotation, DataflowError)
    assert str(error.value) == f"`option` is {value!r}, but it should {wanted}."


@dataclass(frozen=True)
class Options:
    steps: StrictCount = 1
    shuffle: Annotated[Flag, TYPE_ERROR] = False

    def __post_init__(self):
        check_fields(self, Options)


@dataclass(frozen=True)
class UsersOptions(Options):
    steps: int = 2
    weights: np.ndarray = None


def test_a_dataclass_keeps_its_values_and_a_subclass_keeps_its_checks():
    assert type(UsersOptions(np.int8(3)).steps) is np.int8
    with pytest.raises(InputError, match="`steps` is 0"):
        UsersOptions(0)
    with pytest.raises(TypeError, match="`shuffle` is 'yes'"):
        UsersOptions(shuffle="yes")
