"""Objectives with models of Transformers. `tests/slow/test_trl.py` compares them with TRL's."""

import math

import pytest

from distilling import assert_distils_as_a_plain_loop
from objective_runs import overrides
from support import FIXTURES
from unified_trainer import InputError


def test_a_llama_learns_from_gpt2_as_in_a_plain_loop(bases, tunes):
    assert_distils_as_a_plain_loop(
        tunes, bases["llama"], bases["gpt2"], "training.max_steps=3", temperature=2, next_token_weight=0.3
    )


def test_a_teacher_with_another_vocabulary_is_refused_by_the_first_id_that_differs(bases, tunes):
    settings = (
        f"model.pretrained={bases['llama']}",
        f"objective={{type: distill, teacher: {FIXTURES / 'v1' / 'run'}}}",
    )
    with pytest.raises(InputError, match=r"`objective.teacher`: .* has another vocabulary .*: id 0 is"):
        tunes.train("run", *settings)
    assert not tunes.saved("run")


def test_a_model_of_transformers_has_no_dropout_under_dpo_and_still_checkpoints(bases, tunes):
    base = bases.copy("gpt2", tunes.folder / "base", resid_pdrop=0.5)
    model = f"model={{pretrained: {base}, type: transformers}}"
    tunes.train("run", *overrides(tunes, "dpo", model, "training.activation_checkpointing=true"), stop_at=1)
    assert tunes.column("run") == [pytest.approx(math.log(2), abs=1e-5)]
