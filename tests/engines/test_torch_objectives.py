"""The parts of an objective that are specific to torch: log-probabilities, memory and shared prompts."""

import weakref

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from objective_cases import log_softmax, replies_to
from support import MODELS, language_engine, random_batch
from torch_ranks import ADAPTED, LLAMA, engine_for, step_of
from unified_trainer.config.objective import DistillConfig
from unified_trainer.distributed.assignment import SINGLE_DEVICE
from unified_trainer.engine import targets
from unified_trainer.engine.objective import Objective
from unified_trainer.objectives.distill import Distillation
from unified_trainer.objectives.replies import ReplyBatcher, Row
from unified_trainer.objectives.tokens import with_token_weights
from unified_trainer_torch.objective import XP


def test_log_probabilities_have_the_gradients_of_finite_differences():
    def used_in_both_ways(logits):
        log_probs = XP.log_softmax(logits)
        return XP.take(log_probs, columns) + (log_probs**2).sum(-1) * XP.take(logits, columns)

    columns, logits = torch.tensor([4, 0, 4]), torch.linspace(-2, 9, 15, dtype=torch.float64).sin()
    assert torch.autograd.gradcheck(used_in_both_ways, logits.view(3, 5).requires_grad_())


@pytest.mark.parametrize("name", ["smollm3-unlike", "gemma4-all", "gpt_oss-all"])
def test_a_window_counts_the_prompt_and_a_reply_of_its_own(name):
    engine, replies = language_engine("torch", MODELS[name]), replies_to(7, 8, 3, 6)
    engine.use_objective(Objective())
    [(_, found)] = ReplyBatcher(1, True).token_values(engine, [Row(replies)])
    for reply, values in zip(replies, found, strict=True):
        log_probs = log_softmax(engine.logits(reply.tokens[None, :-1])[0, 6:])
        np.testing.assert_allclose(values, log_probs[np.arange(len(values)), reply.tokens[7:]], atol=1e-4)


class LiveLogits(TorchDispatchMode):
    """Notes the most tokens for which a value of each id exists at one time."""

    def __init__(self, ids):
        super().__init__()
        self.ids, self.most = ids, 0
        self._tokens = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.ndim > 1 and x.shape[-1] == self.ids:
                is_head = x.shape[0] == LLAMA.width
                self._tokens[x.untyped_storage()] = 0 if is_head else x.numel() // self.ids
        self.most = max(self.most, sum(self._tokens.values()))
        return result


@pytest.mark.parametrize("model", [LLAMA, ADAPTED], ids=["whole", "lora"])
def test_the_logits_that_are_alive_do_not_grow_with_the_batch(monkeypatch, model):
    monkeypatch.setattr(targets, "chunk_size", lambda *_, **__: 8)
    student, most = engine_for(model, SINGLE_DEVICE, precision="fp32"), []
    settings = DistillConfig(teacher="teacher", temperature=2, next_token_weight=0.5)
    student.use_objective(Distillation(settings), language_engine("torch", MODELS["gpt2"]))
    for rows in (2, 12):
        with LiveLogits(model.vocab_size) as live:
            student.step(step_of(with_token_weights(random_batch(rows))))
        most.append(live.most)
    assert 0 < most[0] == most[1] < 11 * 16
