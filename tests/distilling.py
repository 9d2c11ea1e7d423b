"""Distillation as a plain torch loop over Transformers' models, beside a run of ours."""

import itertools

import numpy as np
import torch
from numpy.testing import assert_allclose
from torch.nn import functional as F

from bases import in_transformers
from unified_trainer import load_config, load_weights
from unified_trainer.data.order import Position
from unified_trainer.jobs.data.opening import open_data


def plain_steps(config, student, teacher, temperature, next_token_weight):
    """Train `student` by SGD, and yield the loss, KL and gradient norm of each step. The rows are ours."""
    optimizer = torch.optim.SGD(student.parameters(), config.optimizer.learning_rate)
    for step in itertools.islice(open_data(config).feed.step_batches(Position()), config.training.max_steps):
        ids, labels = (
            torch.from_numpy(np.concatenate([batch[name] for batch in step.micro_batches])).long()
            for name in ("input_ids", "labels")
        )
        logits, taught = student(ids).logits[labels >= 0], teacher(ids).logits[labels >= 0].detach()
        kl = F.kl_div(
            (logits / temperature).log_softmax(-1), (taught / temperature).softmax(-1), reduction="batchmean"
        )
        loss = kl + next_token_weight * F.cross_entropy(logits, labels[labels >= 0])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(student.parameters(), config.optimizer.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), kl.item(), norm.item()


def assert_distils_as_a_plain_loop(tunes, student, teacher, *overrides, temperature, next_token_weight):
    settings = [f"model.pretrained={student}", "optimizer.name=sgd", "optimizer.learning_rate=0.3"]
    settings += [f"objective={{type: distill, teacher: {teacher}}}", f"objective.temperature={temperature}"]
    tunes.train("run", *settings, f"objective.next_token_weight={next_token_weight}", *overrides)
    config, model = load_config(tunes.folder / "run"), in_transformers(student)
    expected = list(plain_steps(config, model, in_transformers(teacher), temperature, next_token_weight))
    logged = np.transpose([tunes.column("run", key) for key in ("loss", "kl", "grad_norm")])
    assert_allclose(logged, expected, rtol=1e-4)
    weights = load_weights(tunes.folder / "run")
    for name, parameter in model.named_parameters():
        assert_allclose(weights[name], parameter.detach(), rtol=0, atol=1e-5, err_msg=name)
