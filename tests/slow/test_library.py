"""`model.type: transformers` with a published image-and-text model, which is downloaded."""

import json

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from loader_kit import write_samples
from support import Runs, cli

pytestmark = pytest.mark.slow

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONFIG = f"""\
backend: torch
output_dir: run
model: {{type: transformers, pretrained: {VISION}, lora: {{layers: 2}}}}
data: {{train: samples, validation: samples}}
optimizer: {{learning_rate: 1e-3, warmup_steps: 1}}
training: {{max_steps: 1, batch_size: 1, log_interval: 1}}
"""


def run(*arguments, cwd):
    done = cli(*arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_smolvlm_learns_from_an_image_and_loads_in_peft(tmp_path):
    samples = write_samples(tmp_path / "samples", [[["red.png", "Which flag?"], ["Danger."]]])
    image = Image.new("RGB", (256, 64), "red")  # A wide one has few tiles.
    image.save(samples / "red.png")
    (tmp_path / "config.yaml").write_text(CONFIG)
    run("train", "config.yaml", cwd=tmp_path)
    run("export", "run", "peft", "--format=peft", cwd=tmp_path)
    question = "--prompt=What is the capital of France?"
    assert "Paris" in run("generate", "run", question, "--temperature=0", "--max-tokens=12", cwd=tmp_path)

    processor = AutoProcessor.from_pretrained(tmp_path / "peft")
    turns = json.loads((samples / "samples.json").read_text())[0]["conversation"]
    inputs = processor(text=processor.apply_chat_template(turns), images=[image], return_tensors="pt")
    labels = inputs["input_ids"].clone()
    labels[:, : -len(processor.tokenizer.encode(" Danger.<end_of_utterance>\n"))] = -100
    model, runs = (
        AutoModelForImageTextToText.from_pretrained(VISION, dtype=torch.float32),
        Runs(tmp_path, None, None),
    )
    with torch.no_grad():
        before = model(**inputs, labels=labels).loss.item()
        after = PeftModel.from_pretrained(model, tmp_path / "peft")(**inputs, labels=labels).loss.item()
    assert after < before - 0.01
    assert runs.column("run") + runs.column("run", "eval_loss") == pytest.approx([before, after], abs=1e-3)
