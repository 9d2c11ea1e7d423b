"""`train` as a notebook calls it: with data in memory, and with callbacks."""

from in_memory import check_a_run_that_is_stopped_and_goes_on


def test_data_in_memory_and_callbacks_change_no_bit_of_a_run_that_is_stopped_and_goes_on(runs):
    check_a_run_that_is_stopped_and_goes_on(runs)
