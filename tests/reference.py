"""Transformers' models and torch's plain optimizers: what our numbers are checked against."""

import torch
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from unified_trainer.data.order import Position
from unified_trainer.jobs.data.opening import open_data


def _llama(model):
    rope = {"rope_type": "default", "rope_theta": model.rope_theta}
    sizes = {"intermediate_size": model.ffn_width, "num_key_value_heads": model.kv_heads}
    return sizes | {"rms_norm_eps": model.norm_eps, "rope_parameters": rope}


def _smollm3(model):
    window = {"use_sliding_window": bool(model.sliding_window), "sliding_window": model.sliding_window}
    has_rope = model.nope_layers and [int(index not in model.nope_layers) for index in range(model.layers)]
    return _llama(model) | window | {"no_rope_layers": has_rope, "pad_token_id": None}


SETTINGS = {
    "llama": _llama,
    "smollm3": _smollm3,
    "gpt2": lambda model: {"n_inner": model.ffn_width, "layer_norm_epsilon": model.norm_eps},
}


def transformers_model(model, weights):
    """Built here from the settings, not by the exporter, so that the two cannot share a mistake."""
    shared = {"vocab_size": 256, "tie_word_embeddings": model.tie_embeddings, "attn_implementation": "eager"}
    shared |= {
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "num_attention_heads": model.heads,
    }
    shared |= {"max_position_embeddings": model.context_length, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(model.type, **shared, **SETTINGS[model.type](model))
    built = AutoModelForCausalLM.from_config(config)
    assert set(weights) == {name for name, _ in built.named_parameters()}
    for name, parameter in built.named_parameters():
        parameter.data.copy_(as_linear(built, name, torch.from_numpy(weights[name])))
    return built.eval()


def as_linear(built, name, tensor):
    module = built.get_submodule(name.rpartition(".")[0])
    return tensor.t() if isinstance(module, Conv1D) else tensor


def logits_and_loss(built, batch):
    logits = built(torch.from_numpy(batch["input_ids"]).long()).logits
    return logits, F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch["labels"]).long().flatten())


def losses_of_a_plain_loop(config):
    """For AdamW with a cosine schedule. Only the initial weights and the rows come from our code."""
    from transformers import get_cosine_schedule_with_warmup

    settings, steps = config.optimizer, config.training.max_steps
    built = transformers_model(
        config.model, {p.name: p.initial_value(config.seed) for p in config.model.parameters()}
    )
    decayed = [
        p for name, p in built.named_parameters() if not any(s in name for s in ("norm", "ln_", "bias"))
    ]
    spared = [p for p in built.parameters() if not any(p is other for other in decayed)]
    groups = [
        {"params": decayed, "weight_decay": settings.weight_decay},
        {"params": spared, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, settings.learning_rate)
    cosine = get_cosine_schedule_with_warmup(optimizer, settings.warmup_steps, steps).lr_lambdas[0]
    losses = []
    for step, draw in zip(range(1, steps + 1), open_data(config).feed.step_batches(Position()), strict=False):
        for group in optimizer.param_groups:
            group["lr"] = settings.learning_rate * cosine(step if step <= settings.warmup_steps else step - 1)
        [batch] = draw.micro_batches
        _, loss = logits_and_loss(built, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(built.parameters(), settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
