"""Published models go to llama.cpp, and come from its files."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from gguf import GGUFReader
from transformers import AutoModelForCausalLM, AutoTokenizer

from llama_cpp_logits import llama_cpp_logits
from unified_trainer import load_config, train
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.model_io.loading import load_weights, open_model
from unified_trainer_hf.consumers import llama_cpp

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp on the PATH"),
]

INSTRUCT, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
QUESTION, REPLY = "What is a loom for?", "A loom weaves 36 red threads at dawn."
CHAT = [{"role": "user", "content": QUESTION}]
EXACT = 2e-3
"""The largest difference, over the whole vocabulary, in a log-probability that fp32 explains."""


def fine_tune(base, folder):
    record = {"messages": [*CHAT, {"role": "assistant", "content": REPLY}]}
    (data := folder / "chats.jsonl").write_text(f"{json.dumps(record)}\n" * 4)
    config = {
        "output_dir": folder / "run",
        "backend": "torch",
        "model": {"pretrained": base, "lora": {}},
        "data": {"train": data, "seq_len": 64},
        "optimizer": {"learning_rate": 2e-3, "warmup_steps": 0, "schedule": "constant"},
        "training": {"max_steps": 12, "batch_size": 1},
    }
    (file := folder / "run.json").write_text(json.dumps(config, default=str))
    train(load_config(file), progress=False)
    return folder / "run"


def chat_ids(name):
    chat = [*CHAT, {"role": "assistant", "content": REPLY}]
    return AutoTokenizer.from_pretrained(name).apply_chat_template(chat).input_ids


def distance(model, ids, file, adapter=None):
    ours = load_engine(open_model(model), "torch", ema=False).logits(np.array([ids], np.int32))[0]
    both = (np.asarray(logits, np.float64) for logits in (ours, llama_cpp_logits(file, ids, adapter)))
    return np.abs(np.subtract(*(x - np.logaddexp.reduce(x, -1, keepdims=True) for x in both))).max()


def test_a_fine_tune_in_q8_0_gives_our_reply_and_stops(tmp_path):
    export(run := fine_tune(INSTRUCT, tmp_path), file := tmp_path / "tuned.gguf", dtype="q8_0")
    assert generate(run, QUESTION, max_tokens=40, temperature=0, backend="torch").strip() == REPLY
    command = [
        "llama-completion",
        "--model",
        file,
        "--offline",
        "--jinja",
        "--single-turn",
        "--prompt",
        QUESTION,
    ]
    command += [
        "--temp",
        "0",
        "--predict",
        "40",
        "--ctx-size",
        "256",
        "--threads",
        "1",
        "--no-display-prompt",
    ]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == f"{REPLY} [end of text]"


def test_a_q4_k_m_file_trains_and_takes_its_adapter(tmp_path):
    export(INSTRUCT, base := tmp_path / "base.gguf", dtype="q4_k_m")
    assert {"Q4_K", "Q5_0", "Q6_K", "Q8_0"} <= {x.tensor_type.name for x in GGUFReader(base).tensors}
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=base.name, dtype="float32").state_dict()
    for name, tensor in load_weights(base).items():
        np.testing.assert_array_equal(tensor, theirs[name].numpy(), err_msg=name)
    del theirs

    export(run := fine_tune(base, tmp_path), adapter := tmp_path / "adapter.gguf", adapter=True)
    # With quantized matrices llama.cpp rounds the activations too, so an exact comparison needs them decoded.
    command = ["llama-quantize", "--allow-requantize", base, decoded := tmp_path / "decoded.gguf", "F32", "1"]
    subprocess.run(command, check=True, capture_output=True)
    ids = chat_ids(INSTRUCT)
    assert distance(run, ids, decoded, adapter) < EXACT
    with_adapter, without = (llama_cpp_logits(base, ids, one).argmax(-1)[-12:-2] for one in (adapter, None))
    assert with_adapter.tolist() == ids[-11:-1] != without.tolist()


def test_granite_4(tmp_path):
    export(GRANITE, file := tmp_path / "granite.gguf", dtype="fp32")
    assert distance(GRANITE, chat_ids(GRANITE), file) < EXACT
    prompt = AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(CHAT, add_generation_prompt=True)
    assert llama_cpp.chat_ids(file, CHAT) == prompt.input_ids
