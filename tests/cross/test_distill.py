"""Distillation against a plain torch loop. `tests/slow/test_trl.py` has it on every backend."""

from distilling import assert_distils_as_a_plain_loop


def test_a_llama_learns_from_gpt2_as_in_a_plain_loop(bases, tunes):
    assert_distils_as_a_plain_loop(
        tunes, bases["llama"], bases["gpt2"], "training.max_steps=3", temperature=2, next_token_weight=0.3
    )
