"""`model.type: transformers` under `fsdp`, against the same run on one device."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, Idefics3Config

from bases import IDS, FineTunes, their_logits
from forks import PRELOADED, train_on_ranks
from loader_kit import save_processor, write_samples
from ranks import TWO_GROUPS, assert_alike
from unified_trainer import load_weights
from unified_trainer.jobs.export.export import export

pytestmark = pytest.mark.slow

PRELOADED += ["unified_trainer_torch.transformers_model.sharded", "transformers.modeling_utils"]
PRELOADED += ["unified_trainer_lightning.backend", "transformers.models.gemma2.modeling_gemma2"]

SIZES = {"vocab_size": 256, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 1, "head_dim": 12}
KINDS = {
    "gemma2": GROUPED | {"final_logit_softcapping": 1.0, "sliding_window": 4},  # Scales, ties and caps
    "mixtral": GROUPED | {"num_local_experts": 8},  # Its files have each expert by itself.
    "mamba": {"state_size": 4},  # Matrices that are read directly, and one that needs fp32
    "phi": {"hidden_size": 32, "intermediate_size": 64},  # Wide enough to be quantized
    "falcon": {},  # Its own class of linear layer
    "biogpt": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},  # No `_no_split_modules`
}
TWO = "parallel={devices: 2, strategy: fsdp}"
LORA = "model.lora={rank: 2}"
CHECKPOINTING = "training.activation_checkpointing=true"


def enlivened(auto, config):
    torch.manual_seed(0)
    model = auto.from_config(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    return model.bfloat16()


@pytest.fixture
def runs(tmp_path):
    """Documents of many lengths, so that the ranks make unequal numbers of passes."""
    lengths = np.random.RandomState(0).choice([3, 5, 9, 14, 30], 120)
    texts = ("the loom weaves a long red thread"[at % 3 :][:length] for at, length in enumerate(lengths))
    (data := tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return FineTunes(tmp_path, data, "torch")


def settings_for(runs, kind):
    config = AutoConfig.for_model(kind, **SIZES | KINDS[kind])
    enlivened(AutoModelForCausalLM, config).save_pretrained(base := runs.folder / "base")
    return (
        f"model={{type: transformers, pretrained: {base}}}",
        "data={seq_len: 32, tokenizer: bytes, validation_fraction: 0.2, isolate_documents: true}",
        "training.batch_size=5",
        "training.micro_batch_size=1",
        "training.ema_decay=0.9",
        "optimizer.learning_rate=1e-3",
        "evaluation.eval_steps=2",
    )


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("gemma2", []),
        ("gemma2", [LORA, CHECKPOINTING]),
        ("mixtral", [CHECKPOINTING]),
        ("mixtral", [LORA]),
        ("phi", [LORA, "model.quantization={group_size: 32}"]),
        ("mamba", []),
        ("falcon", [LORA]),
        ("biogpt", [CHECKPOINTING]),
    ],
)
def test_a_sharded_run_changes_layouts_and_is_exported(runs, kind, more):
    settings = *settings_for(runs, kind), *more
    runs.train("whole", *settings)
    train_on_ranks(runs.config("run", *settings, TWO_GROUPS), 2)
    train_on_ranks(runs.config("run", *settings, "parallel={devices: 3, strategy: fsdp}"), 4)
    train_on_ranks(runs.config("run", *settings, TWO, "backend=lightning"))
    assert_alike(runs, "run", "whole")
    assert any(".shard-1." in name for name in runs.manifest("run", 6)["files"])
    logits = []
    for name in ("run", "whole"):
        export(runs.folder / name, out := runs.folder / f"{name}-hf", format="hf", dtype="fp32", ema=True)
        logits.append(their_logits(AutoModelForCausalLM.from_pretrained(out), IDS % 256))
    np.testing.assert_allclose(*logits, atol=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_stays_near_one_device(runs, kind):
    settings = *settings_for(runs, kind), "training.precision=bf16", "training.max_steps=2"
    runs.train("whole", *settings)
    train_on_ranks(runs.config("run", *settings, TWO))
    for key in ("loss", "grad_norm", "eval_loss"):
        assert runs.column("run", key) == pytest.approx(runs.column("whole", key), rel=2e-2)


def test_an_adapter_on_a_sharded_run_of_ours(runs):
    settings = *settings_for(runs, "falcon"), "training.max_steps=2"
    train_on_ranks(runs.config("first", *settings, TWO))
    settings += (f"model.pretrained={runs.folder / 'first'}", LORA)
    runs.train("whole", *settings)
    train_on_ranks(runs.config("run", *settings, TWO))
    assert_alike(runs, "run", "whole")


@pytest.mark.parametrize("lora", ["null", "{rank: 2}", "{rank: 2, targets: [fc1]}"])
def test_a_rank_may_have_no_image(tmp_path, lora):
    """The last adapter lies in the image tower alone."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config=sizes | {"model_type": "llama", "vocab_size": 100, "pad_token_id": 0},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        scale_factor=2,
        image_token_id=80,
        pad_token_id=0,
    )
    base = save_processor(tmp_path / "base", image_seq_len=1)
    enlivened(AutoModelForImageTextToText, config).save_pretrained(base)
    chats = [[["red.png", "10"], ["20 21"]], [["11 12"], ["13"]], [["blue.png", "10"], ["30"]]]
    runs = FineTunes(tmp_path, write_samples(tmp_path / "samples", chats), "torch")
    settings = f"model={{type: transformers, pretrained: {base}, lora: {lora}}}", "data.seq_len=40"
    settings += ("training.batch_size=3", "training.micro_batch_size=1", "optimizer.learning_rate=1e-3")
    runs.train("whole", *settings)
    train_on_ranks(runs.config("run", *settings, TWO))
    assert_alike(runs, "run", "whole")
    if lora == "null":
        weights, expected = (load_weights(tmp_path / name) for name in ("run", "whole"))
        name = "model.vision_model.encoder.layers.0.mlp.fc1.weight"
        np.testing.assert_allclose(weights[name], expected[name], atol=1e-4)
