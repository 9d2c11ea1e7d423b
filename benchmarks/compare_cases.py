"""These are the small, seeded workloads that `compare_commits.py` runs on each tree.

A case runs in an empty folder, and all that it leaves there is its record. It may use only public names, the
command line and the stored formats, so that it runs on any commit. Its name starts with its framework, and
the cases of one framework share a process. No case depends on another.
"""

import csv
import itertools
import json
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import asdict
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from io import StringIO
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
    "JAX_PLATFORMS": "cpu",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "PYTHONHASHSEED": "0",
}
INPUTS = "../inputs"
TEXT, DOCUMENTS, CHATS = f"{INPUTS}/text.txt", f"{INPUTS}/documents.jsonl", f"{INPUTS}/chats.jsonl"
BASE = f"{INPUTS}/base"
WORDS = ["the", "then", "in", "inner", "river", "stone", "under", "there", "tin", "winter", "café", "42"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IMAGE_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LOW_RANKS = {f"{name}_low_rank": 8 for name in ("decay", "a", "v", "g")}
MESSAGES = StringIO()
"""This takes the standard error of all commands, since a log handler keeps the stream that it first saw."""


# The inputs


def sentence(draws: random.Random, longest: int) -> str:
    return " ".join(draws.choices(WORDS, k=draws.randint(1, longest))) + "."


def write_json(path: str | Path, value: object) -> None:
    Path(path).write_text(json.dumps(value, indent=1, default=str))


def write_jsonl(path: Path, rows: Iterable[object]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_jsonl(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_inputs(folder: Path) -> None:
    """Write a text, documents, conversations, a table and a pretrained model."""
    draws = random.Random(0)
    folder.mkdir(exist_ok=True)
    (folder / "text.txt").write_text("\n".join(sentence(draws, 9) for _ in range(60)), encoding="utf-8")
    (folder / "short.txt").write_text("\n".join(sentence(draws, 9) for _ in range(5)), encoding="utf-8")
    for name in ("documents", "stream"):
        rows = ({"text": sentence(draws, 12), "dataset_name": draws.choice("abc")} for _ in range(60))
        write_jsonl(folder / f"{name}.jsonl", rows)
    chats = (
        [
            {"role": role, "content": sentence(draws, 2)}
            for role in ["user", "assistant"] * draws.randint(1, 2)
        ]
        for _ in range(30)
    )
    write_jsonl(folder / "chats.jsonl", ({"messages": chat} for chat in chats))
    with (folder / "table.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["length", "mass", "colour", "day", "site", "kind", "price"])
        for _ in range(120):
            length, mass = round(draws.gauss(5, 1), 2), round(draws.gauss(40, 9), 1)
            kind = "large" if length + draws.gauss(0, 1) > 5 else "small"
            price = round(length + mass / 9 + draws.gauss(0, 1), 2)
            colour, day = draws.choice(["red", "blue", "green"]), f"2020-03-{draws.randint(10, 28)}"
            site = f"site {draws.randrange(12)}"
            table.writerow([length, mass if draws.random() > 0.1 else "", colour, day, site, kind, price])
    write_base(folder / "base")


def write_tokenizer(folder: Path) -> int:
    """Write a byte-level BPE tokenizer with a chat template and FIM tokens, and return its size."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    special = ["<pad>", "<s>", "<|im_end|>", "<|im_start|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
    merges = [("t", "h"), ("th", "e"), ("i", "n"), ("e", "r"), ("s", "t"), ("a", "n"), ("a", "s")]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|im_end|>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML}
    write_json(folder / "tokenizer_config.json", names | settings)
    return len(tokens)


def write_base(folder: Path) -> None:
    """Write a random Qwen3 in bf16, as Transformers stores one."""
    folder.mkdir(exist_ok=True)
    vocabulary = write_tokenizer(folder)
    block = {
        "input_layernorm": (16,),
        "post_attention_layernorm": (16,),
        **{f"self_attn.{name}_norm": (8,) for name in "qk"},
        **{f"self_attn.{name}_proj": (16, 16) for name in "qo"},
        **{f"self_attn.{name}_proj": (8, 16) for name in "kv"},
        **{f"mlp.{name}_proj": (32, 16) for name in ("gate", "up")},
        "mlp.down_proj": (16, 32),
    }
    shapes = {"embed_tokens": (vocabulary, 16), "norm": (16,)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in block.items()}
    draws = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": draws.normal(len(shape) == 1, 0.2, shape).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": vocabulary,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "max_position_embeddings": 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    write_json(folder / "config.json", config)


def write_images() -> tuple[str, str]:
    """Write a random image-and-text model and conversations with images, and return their folders."""
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Config, Idefics3Processor
    from transformers.models.idefics3 import Idefics3ImageProcessor

    model, samples = Path(INPUTS, "vision"), Path(INPUTS, "images")
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    special = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_tokens(special, special_tokens=True)
    size = {"longest_edge": 8}
    pixels = Idefics3ImageProcessor(size=size, max_image_size=size, do_image_splitting=False)
    Idefics3Processor(pixels, tokenizer, image_seq_len=1, chat_template=IMAGE_TEMPLATE).save_pretrained(model)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config=sizes | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(model)

    samples.mkdir(exist_ok=True)
    conversations = []
    for index, colour in enumerate(["red", "green", "blue", "orange", "white", "purple"]):
        Image.new("RGB", (16, 12), colour).save(samples / f"{colour}.png")
        question = [{"type": "image", "image": f"{colour}.png"}, {"type": "text", "text": WORDS[index]}]
        reply = [{"type": "text", "text": colour}]
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        conversations.append({"source": {"dataset": "ab"[index < 4], "revision": "1"}, "conversation": turns})
    write_json(samples / "samples.json", conversations)
    write_json(samples / "manifest.json", {"sample_count": len(conversations)})
    return str(model), str(samples)


def regression_rows() -> dict[str, np.ndarray]:
    x = np.random.default_rng(0).normal(size=(44, 4)).astype(np.float32)
    return {"x": x, "y": np.sin(x.sum(1, keepdims=True))}


def regression_batches() -> tuple[Any, Any]:
    """Return shuffled training batches, of which the last is short, and validation batches."""
    from unified_trainer import Data

    rows = list(zip(*regression_rows().values(), strict=True))
    return Data.from_(rows[:36]).shuffle(3).batch(8), Data.from_(rows[36:]).batch(8)


# One small network, in each framework


def torch_net() -> Any:
    from torch import nn

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.hidden, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

        def forward(self, x: Any) -> Any:
            return self.head(self.hidden(x).tanh())

    return Net()


def jax_net(rngs: Any) -> Any:
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self) -> None:
            self.hidden, self.head = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)

        def __call__(self, x: Any) -> Any:
            return self.head(nnx.tanh(self.hidden(x)))

    return Net()


def mlx_net() -> Any:
    from mlx import nn

    class Net(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.hidden, self.head = nn.Linear(4, 8), nn.Linear(8, 1)

        def __call__(self, x: Any) -> Any:
            return self.head(nn.tanh(self.hidden(x)))

    return Net()


def squared_error(model: Any, x: Any, y: Any) -> tuple[Any, dict[str, Any]]:
    error = model(x) - y
    return (error * error).mean(), {"mae": abs(error).mean()}


# Runs from a config


def command(*arguments: str, stdout: str = os.devnull) -> None:
    """Run the tree's command line in this process, and write what it prints to `stdout`."""
    (script,) = entry_points(group="console_scripts", name="unified-trainer")
    sys.argv = [script.name, *arguments]
    with Path(stdout).open("w", encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(MESSAGES):
        try:
            script.load()()
        except SystemExit as stop:
            if stop.code:
                last = MESSAGES.getvalue()[-600:]
                raise RuntimeError(f"`{' '.join(arguments)}` exited with {stop.code}:\n{last}") from None


def configure(backend: str, **sections: Any) -> None:
    """Write `run.json`, the config of a six-step run in which each step is logged."""
    defaults = {
        "optimizer": {"learning_rate": 0.01, "warmup_steps": 2, "weight_decay": 0.1},
        "training": {"max_steps": 6, "batch_size": 4, "log_interval": 1},
    }
    merged = {name: values | sections.get(name, {}) for name, values in defaults.items()}
    write_json("run.json", {"backend": backend, "output_dir": "run", "seed": 7} | sections | merged)


def train_with_a_stop() -> None:
    command("train", "run.json", "--stop-at", "3")
    command("train", "run")


def generate(backend: str, *options: str) -> None:
    prompt = "--prompt", "the river", "--max-tokens", "6", "--seed", "1"
    command("generate", "run", "--backend", backend, *prompt, *options, stdout="generated.txt")


def evaluate(backend: str, data: str, *options: str) -> None:
    command("eval", "run", "--backend", backend, "--data", data, "--json", *options, stdout="eval.json")


def llama(backend: str) -> None:
    """Train with GQA, biases, rope scaling and a tied head on packed documents, with EMA and retention."""
    model = {"layers": 2, "width": 16, "heads": 4, "kv_heads": 2, "ffn_width": 32, "tie_embeddings": True}
    model |= {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"factor": 4, "original_context": 16}}
    data = {"train": DOCUMENTS, "tokenizer": BASE, "seq_len": 32, "validation_fraction": 0.1}
    configure(
        backend,
        model=model,
        data=data | {"fim_rate": 0.5, "fim_spm_rate": 0.5, "bos_rate": 0.5, "cache_dir": "tokens"},
        optimizer={"max_grad_norm": 0.5},
        training={"micro_batch_size": 2, "ema_decay": 0.9},
        evaluation={"eval_steps": 2, "load_best_model_at_end": True},
        checkpoint={"save_steps": 1, "save_total_limit": 2},
        loggers=["csv"],
    )
    train_with_a_stop()
    evaluate(backend, f"{INPUTS}/short.txt", "--ema")
    generate(backend, "--top-k", "20", "--top-p", "0.9")
    command("export", "run", "exported", "--ema")


def mistral(backend: str) -> None:
    """Train a sliding window with Muon, bf16 and activation checkpointing, on a mixture with a stream."""
    model = {"variant": "mistral", "sliding_window": 8, "layers": 1, "width": 16, "heads": 2, "ffn_width": 32}
    sources = [
        {"name": "text", "path": TEXT, "weight": 1},
        {"name": "documents", "path": DOCUMENTS, "weight": 2},
        {
            "name": "stream",
            "path": f"{INPUTS}/stream.jsonl",
            "weight": 2,
            "streaming": True,
            "buffer_size": 8,
        },
    ]
    validation = [{"name": "short", "path": f"{INPUTS}/short.txt"}]
    configure(
        backend,
        model=model | {"rope_scaling": {"type": "linear", "factor": 2}},
        data={"train": sources, "validation": validation, "tokenizer": BASE, "seq_len": 32},
        optimizer={"name": "muon", "schedule": "wsd", "decay_steps": 2},
        training={"precision": "bf16", "activation_checkpointing": True},
    )
    train_with_a_stop()


def gpt2(backend: str) -> None:
    """Train with dropout, SGD and a dynamic loss scale on bytes, save in the background, and branch."""
    configure(
        backend,
        model={"type": "gpt2", "layers": 1, "width": 16, "heads": 2, "dropout": 0.1},
        data={"train": TEXT, "seq_len": 16},
        optimizer={"name": "sgd", "momentum": 0.9, "schedule": "linear", "min_learning_rate": 0.001},
        training={"micro_batch_size": 2, "loss_scale": "dynamic", "loss_scale_growth_interval": 2},
        checkpoint={"save_steps": 1, "save_total_limit": 1, "keep_every": 4, "save_async": True},
    )
    train_with_a_stop()
    branch = "output_dir=branch", "checkpoint.branch_from=run/checkpoint-4", "data.skip_steps=2"
    command("train", "run.json", *branch)
    generate(backend, "--temperature", "0")
    command("export", "run", "exported", "--dtype", "bf16")


def rwkv7(backend: str) -> None:
    """Train RWKV-7 on packed documents, which reset its state."""
    configure(
        backend,
        model={"type": "rwkv7", "layers": 2, "width": 32, "head_size": 32, "ffn_width": 32} | LOW_RANKS,
        data={"train": DOCUMENTS, "seq_len": 32},
        training={"max_steps": 4, "batch_size": 2},
    )
    command("train", "run.json")
    generate(backend)
    command("export", "run", "exported.safetensors", "--format", "rwkv")


def lora(backend: str, **model: str) -> None:
    """Fine-tune a Qwen3, which norms its queries and keys, with LoRA on conversations."""
    configure(
        backend,
        model={"pretrained": BASE, "lora": {"rank": 2, "dropout": 0.1, "layers": 1}} | model,
        data={"train": CHATS, "seq_len": 80, "chat_date": "2020-01-01"},
        training={"max_steps": 4, "batch_size": 2},
    )
    train_with_a_stop()
    evaluate(backend, CHATS)
    generate(backend, "--system", "tin")
    command("export", "run", "merged")
    command("export", "run", "adapter", "--format", "peft")


def configure_custom(backend: str) -> None:
    ports = {
        name: {"model": f"compare_cases:{name}_net", "loss": "compare_cases:squared_error"}
        for name in ("torch", "jax", "mlx")
    }
    configure(
        backend,
        model={"type": "custom", "custom": ports | {"data": "compare_cases:regression_rows"}},
        data={"validation_fraction": 0.2, "dataflow": {"collate": {"x": "x", "y": "y"}}},
        training={"batch_size": 8, "micro_batch_size": 4, "ema_decay": 0.9},
        evaluation={"eval_steps": 2, "metric_for_best_model": "mae"},
    )


def custom(backend: str) -> None:
    """Train a model, a loss and data of the user's own, past the end of an epoch."""
    configure_custom(backend)
    train_with_a_stop()


def hand_over(is_custom: bool) -> None:
    """Pass one run through all four backends."""
    if is_custom:
        configure_custom("mlx")
    else:
        model = {"variant": "qwen2", "layers": 1, "width": 16, "heads": 2, "ffn_width": 32}
        configure("mlx", model=model, data={"train": TEXT, "seq_len": 16}, training={"ema_decay": 0.9})
    for backend, step in [("mlx", 2), ("jax", 3), ("lightning", 4)]:
        command("train", "run.json", f"backend={backend}", "--stop-at", str(step))
    command("train", "run.json", "backend=torch")


def images() -> None:
    """Fine-tune every weight of an image-and-text model of Transformers."""
    model, samples = write_images()
    configure(
        "torch",
        model={"type": "transformers", "pretrained": model},
        data={"train": samples, "seq_len": 64, "chat_date": "2020-01-01"},
        training={"max_steps": 2, "micro_batch_size": 2, "activation_checkpointing": True},
    )
    command("train", "run.json")
    command("export", "run", "exported")


def token_store() -> None:
    """Write a portable token store, and train on it from Python."""
    from unified_trainer import load_config, load_weights, train

    data = {"train": CHATS, "tokenizer": BASE, "packing": False, "chat_date": "2020-01-01"}
    configure("torch", model={"layers": 1, "width": 16, "heads": 2}, data=data, training={"max_steps": 2})
    command("data", "run.json", "--json", "-o", "store", stdout="data.json")
    result = train(load_config("run.json", "data.train=store"), progress=False)
    write_json("result.json", [result.step, result.finished, result.checkpoint])
    save_file(dict(load_weights(result.checkpoint)), "loaded.safetensors")


# The trainers for a model of the user's own


def seed_generators() -> None:
    """Seed the global generators, whose states a trainer's checkpoints hold.

    They hold torch's only once it is imported, so it always is, whichever cases have run before.
    """
    import torch

    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def jax_trainer() -> None:
    """Train, resume and evaluate with the JAX `Trainer`, in both checkpoint formats."""
    import optax
    from flax import nnx

    from unified_trainer import load_weights
    from unified_trainer_jax import DatasetConfig, Trainer, TrainerCallback, TrainingConfig, load_into

    class Watcher(TrainerCallback):
        def on_step_end(self, trainer: Trainer, logs: dict[str, Any]) -> None:
            seen.append(dict(logs))

    seed_generators()  # The first import of the libraries above draws from NumPy's.
    common = {"save_steps": 2, "save_total_limit": 2, "eval_strategy": "steps", "eval_steps": 4}
    guarded = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "loss_scale": "dynamic"}
    variants = {
        "safetensors": guarded | {"log_interval": 1, "ema_decay": 0.9, "load_best_model_at_end": True},
        # Without a callback or a log at each step, the trainer may run several steps in one call.
        "orbax": {"log_interval": 8, "save_steps": 8, "eval_steps": 8, "optimizer": optax.sgd(0.05, 0.9)},
    }
    for storage, settings in variants.items():
        seen: list[dict[str, Any]] = []
        for steps, resume in [(8, None), (24, "latest")]:
            trainer = Trainer(
                jax_net(nnx.Rngs(steps)),
                TrainingConfig(max_steps=steps, output_dir=storage, **common | settings),
                DatasetConfig(*regression_batches()),
                loss_fn=squared_error,
                callbacks=[Watcher()] if storage == "safetensors" else None,
                checkpoint_format=storage,
            )
            trainer.train(resume)
        model = load_into(jax_net(nnx.Rngs(0)), storage)
        results = {
            "steps": seen,
            "log_history": list(trainer.log_history),
            "evaluation": dict(trainer.evaluate()),
            "best": [trainer.best_metric, trainer.best_model_checkpoint],
            "predictions": model(regression_rows()["x"]).tolist(),
        }
        write_json(f"{storage}.json", results)
        save_file(dict(load_weights(storage)), f"{storage}.safetensors")


def torch_trainer(seed: int) -> Any:
    import torch

    from unified_trainer_torch import Trainer

    torch.manual_seed(seed)
    model = torch_net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    return Trainer(model, optimizer, squared_error, clip_grad_norm=0.5, scheduler=scheduler)


def mlx_trainer(seed: int) -> Any:
    import mlx.core as mx
    from mlx import optimizers

    from unified_trainer_mlx import Trainer

    mx.random.seed(seed)
    optimizer = optimizers.AdamW(optimizers.cosine_decay(0.05, 20), bias_correction=True)
    return Trainer(mlx_net(), optimizer, squared_error, clip_grad_norm=0.5, compile=True)


def fit(new_trainer: Callable[[int], Any]) -> None:
    """Call `fit` with an output folder and with a path template, and resume each with a new trainer."""
    batches, validation = regression_batches()
    reports, events = [], []
    for steps in (4, 11):  # The first call stops inside an epoch.
        trainer = new_trainer(steps)
        trainer.artifact_policy(retention={"keep_last_n": 2}, resume="latest")
        options = {"gradient_accumulation_steps": 2, "monitor": "val_mae", "log_interval": 1, "seed": 1}
        options |= {"validation_data": validation, "output_dir": "run", "loggers": ["csv"]}
        reports += [trainer.fit_report(batches, max_steps=steps, **options), trainer.evaluate()]
    for epochs, resume in [(2, None), (4, "epochs/epoch-1")]:
        trainer = new_trainer(epochs)
        for event in ("before_epoch", "after_step", "after_batch", "checkpoint", "after_epoch", "after_fit"):
            trainer.on(event, lambda context, event=event: events.append(f"{event}: {sorted(context)}"))
        options = {"checkpoint_path": "epochs/epoch-{epoch}", "metadata": {"note": "a"}, "patience": 3}
        reports.append(trainer.fit_report(batches, epochs=epochs, resume_from=resume, **options))
    trainer.save_run_bundle("bundle.json", reports[-1])
    write_json("reports.json", reports)
    write_json("events.json", events)


def experiment(is_regression: bool) -> None:
    """Compare classical and neural models on a table with gaps, categories and dates, and score its rows."""
    table = f"{INPUTS}/table.csv"
    mlp = {"type": "mlp", "width": 8, "dropout": 0.1, "max_epochs": 3, "accumulate_grad_batches": 2}
    if is_regression:
        data = {"target": "price", "groups": [], "fold_index": 0}
        config = {"models": [mlp, "linear"], "refit": True}
    else:
        data = {"target": "kind", "groups": ["site"], "fold_index": None}
        logistic = {"type": "logistic", "search": {"C": [0.1, 1.0]}}
        config = {"models": [mlp, logistic], "baseline": "logistic", "metrics": ["matthews_corrcoef"]}
    config |= {"output_dir": "run", "data": data | {"path": table, "n_folds": 3}}
    write_json("experiment.json", config | {"trainer": {"num_workers": 0, "learning_rate": 0.01}})
    command("experiment", "experiment.json")
    for model in ("mlp", "linear" if is_regression else "logistic"):
        command("predict", "run", "--data", table, "--model", model, "-o", f"{model}.csv")


def compressor() -> None:
    """Train a byte model with `rwkv.train`, train it further, and code a file with it."""
    from unified_trainer_torch.rwkv import TrainConfig, TrainModelConfig, train

    sizes = {"hidden_size": 32, "num_heads": 1, "head_dim": 32, "num_layers": 2, "intermediate_size": 32}
    short, model = f"{INPUTS}/short.txt", "model.safetensors"
    settings = {"dataset_path": TEXT, "output_model_path": model, "steps": 2, "batch_size": 2, "seq_len": 16}
    settings |= {"grad_accum_steps": 2, "lr": 0.01, "model_cfg": TrainModelConfig(**sizes, **LOW_RANKS)}
    first = train(TrainConfig(**settings), progress=False)
    further = TrainConfig(**settings, resume_model_path=model, validate_roundtrip_path=short)
    write_json("reports.json", [asdict(first), asdict(train(further, progress=False))])
    command("compress", model, short, "short.utrz", "--segment-bytes", "64")
    command("decompress", model, "short.utrz", "restored.txt")


# The dataloaders of `unified_trainer_hf`


def describe_array(array: Any) -> object:
    if not hasattr(array, "dtype"):
        return array
    return {"dtype": str(array.dtype), "shape": list(array.shape), "values": array.flatten().tolist()}


def write_batches(name: str, batches: Iterable[dict[str, Any]], count: int | None = None) -> None:
    taken = itertools.islice(batches, count)
    rows = [{key: describe_array(value) for key, value in batch.items()} for batch in taken]
    assert rows, f"{name} has no batches"
    write_jsonl(Path(f"{name}.jsonl"), rows)


def document_loaders() -> None:
    """Read joined documents with shuffling, FIM, ranks, resuming, a stream and both caches."""
    from datasets import Dataset, DatasetDict
    from transformers import AutoTokenizer

    import unified_trainer_hf as hf

    tokenizer, rows, saved = AutoTokenizer.from_pretrained(BASE), read_jsonl(DOCUMENTS), f"{INPUTS}/saved"
    splits = {"train": Dataset.from_list(rows[:40]), "validation": Dataset.from_list(rows[40:])}
    DatasetDict(splits).save_to_disk(saved)
    write_batches("from-disk", hf.load_from_disk_fn(saved, "text")["validation"])
    hf.build_packed_token_cache(
        "tokens.bin", tokenizer, saved, num_samples=12, seq_length=20, content_field="text"
    )
    common = {"seed": 1, "tokenizer": tokenizer, "block_size": 16, "content_field": "text", "shuffle_seed": 2}
    common |= {"fim_rate": 0.5, "fim_spm_rate": 0.5, "bos_rate": 0.5, "micro_batch_size": 2}
    common |= {"source_datasets_to_discard": ["c"]}
    cached = {"packed_token_cache_path": "tokens.bin", "fim_rate": 0, "fim_spm_rate": 0, "bos_rate": 1}
    streamed = {"dataset_path": DOCUMENTS, "load_dataset_fn": hf.load_streaming_fn}
    for kind in ("batches", "dataloader"):
        create = getattr(hf, f"create_train_{kind}")
        for name, options in {"saved": {}, "cached": cached, "streamed": streamed}.items():
            write_batches(f"train-{name}-{kind}", create(**common | {"dataset_path": saved} | options), 40)
        for rank in range(2):
            first, resumed = (create(dataset_path=saved, **common).shard(rank, 2) for _ in range(2))
            write_batches(f"rank-{rank}-{kind}", first, 3)
            write_json(f"rank-{rank}-{kind}-state.json", first.state_dict())
            resumed.load_state_dict(first.state_dict())
            write_batches(f"rank-{rank}-{kind}-resumed", resumed, 3)

        # The second round finds the rows that the first has kept.
        create = getattr(hf, f"create_validation_{kind}")
        realized = {"realized_cache_dir": "realized", "eval_samples": 6}
        for name, options in {"varlen": realized, "fixed": {"varlen": False}, "cached": cached}.items():
            write_batches(f"validation-{name}-{kind}", create(None, dataset=saved, **common | options))
        args = {"dataset_path": saved, "data_column": "text", "block_size": 16, "micro_batch_size": 2}
        prepare = getattr(hf, f"prepare_validation_{kind}")
        write_batches(f"prepared-{kind}", prepare(args | {"tokenizer_name": BASE}, data_layout="fixed"))

    windows = hf.ConstantLengthDataset(
        tokenizer, rows, seq_length=16, num_of_sequences=4, content_field="text", return_cu_seqlens=True
    )
    write_batches("windows", windows.shard(1, 2))
    write_batches("padded", [{"array": hf.create_padded_tensor(np.eye(2, dtype=np.int64), (3, 4), -1)}])


def conversation_loaders() -> None:
    """Read conversations, with and without images, padded and packed."""
    from transformers import AutoTokenizer

    import unified_trainer_hf as hf

    tokenizer = AutoTokenizer.from_pretrained(BASE)
    processor, samples = write_images()
    chats = {"dataset_path": CHATS, "block_size": 96, "micro_batch_size": 2, "eval_samples": 7, "seed": 3}
    pictures = {"path": samples, "block_size": 64, "micro_batch_size": 2, "pack_size": 128}
    for kind, layout in itertools.product(("batches", "dataloader"), ("padded_varlen", "packed_varlen")):
        prepare = getattr(hf, f"prepare_automodel_text_validation_{kind}")
        write_batches(f"chats-{layout}-{kind}", prepare(chats, tokenizer=tokenizer, data_layout=layout))
        prepare = getattr(hf, f"prepare_validation_{kind}")
        write_batches(f"prepared-{layout}-{kind}", prepare(chats, tokenizer, data_layout=layout))
        prepare = getattr(hf, f"prepare_multimodal_validation_{kind}")
        batches = prepare(pictures, checkpoint_dir=processor, data_layout=layout)
        write_batches(f"images-{layout}-{kind}", batches)
    joined = hf.create_train_batches(0, tokenizer, 32, {"train": read_jsonl(CHATS)}, "messages", 0, 0, 2)
    write_batches("joined", joined, 5)


CASES: dict[str, Callable[[], None]] = {
    **{
        f"{backend}-{case.__name__}": partial(case, backend)
        for backend in ("torch", "lightning", "jax", "mlx")
        for case in (llama, mistral, gpt2, rwkv7, lora, custom)
    },
    "torch-transformers": partial(lora, "torch", type="transformers"),
    "torch-images": images,
    "torch-token-store": token_store,
    "torch-fit": partial(fit, torch_trainer),
    "torch-compressor": compressor,
    "torch-document-loaders": document_loaders,
    "torch-conversation-loaders": conversation_loaders,
    "lightning-classification": partial(experiment, is_regression=False),
    "lightning-regression": partial(experiment, is_regression=True),
    "lightning-hand-over": partial(hand_over, is_custom=False),
    "lightning-hand-over-custom": partial(hand_over, is_custom=True),
    "jax-trainer": jax_trainer,
    "mlx-fit": partial(fit, mlx_trainer),
}


def assert_imported_from(tree: Path) -> None:
    """Fail if any module of the project came from another place, such as an installed copy."""
    import_module("unified_trainer")
    for name, module in list(sys.modules.items()):
        if name.startswith("unified_trainer") and getattr(module, "__file__", None):
            assert Path(module.__file__).is_relative_to(tree), f"{module.__file__} is not in {tree}"


def run_cases(tree: str, *names: str) -> None:
    """Run each case in a subfolder of the working folder, and write its outcome to `<name>.json`."""
    assert_imported_from(Path(tree))
    if any(name.startswith("mlx") for name in names):
        from unified_trainer_mlx import Trainer  # noqa: F401  It picks the BLAS before MLX is imported.
    write_inputs(Path("inputs"))
    for name in names:
        outcome, started = {"root": str(Path.cwd()), "error": None}, time.perf_counter()
        seed_generators()
        Path(name).mkdir()
        try:
            with chdir(name):
                CASES[name]()
            assert_imported_from(Path(tree))
        except Exception:
            outcome["error"] = traceback.format_exc(limit=-4)
        write_json(f"{name}.json", outcome | {"seconds": round(time.perf_counter() - started, 1)})
