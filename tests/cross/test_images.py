"""An image-and-text model of Transformers, trained on a folder of conversations."""

import json

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3Config

from loader_kit import chat, save_processor, write_samples
from support import Runs
from unified_trainer import load_config, train
from unified_trainer.jobs.data.describe import describe_data
from unified_trainer.jobs.evaluate.evaluate import evaluate
from unified_trainer.jobs.export.export import export
from unified_trainer.jobs.generate import generate
from unified_trainer.utils.errors import InputError

CONVERSATIONS = [
    [["red.png", "10"], ["20 21"]],
    [["blue.png", "10"], ["30"]],
    [["11 12"], ["13"]],
    [["green.png", "red.png", "10"], ["40"], ["blue.png"], ["30 31"]],
]
CONFIG = """\
backend: torch
model: {type: transformers}
data: {seq_len: 40}
optimizer: {learning_rate: 1e-2, warmup_steps: 1}
training: {max_steps: 4, batch_size: 4, log_interval: 1}
"""


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """A folder with a `model` and its `samples`."""
    folder = tmp_path_factory.mktemp("images")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Idefics3Config(
        text_config=sizes | {"model_type": "llama", "vocab_size": 100, "pad_token_id": 0},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
        scale_factor=2,
        image_token_id=80,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    model.save_pretrained(save_processor(folder / "model", image_seq_len=1))
    write_samples(folder / "samples", CONVERSATIONS)
    (folder / "config.yaml").write_text(CONFIG)
    return folder


def configured(given, out, *overrides):
    where = f"model.pretrained={given / 'model'}", f"data.train={given / 'samples'}", f"output_dir={out}"
    return load_config(given / "config.yaml", *where, *overrides)


@torch.no_grad()
def their_loss(model, processor, samples):
    """Each conversation alone. A reply runs from after the id 8 to the id 2."""
    total = count = 0
    for sample in json.loads((samples / "samples.json").read_text()):
        parts = [part for turn in sample["conversation"] for part in turn["content"]]
        images = [Image.open(samples / part["image"]) for part in parts if "image" in part]
        text = processor.apply_chat_template(sample["conversation"])
        inputs = processor(text=text, images=images or None, return_tensors="pt")
        labels, in_reply = inputs["input_ids"].clone(), False
        for at, token in enumerate(labels[0].tolist()):
            labels[0, at] = token if in_reply else -100
            in_reply = token == 8 or (in_reply and token != 2)
        targets = int((labels != -100).sum())
        total, count = total + targets * float(model(**inputs, labels=labels).loss), count + targets
    return total / count


def loaded(folder):
    return AutoModelForImageTextToText.from_pretrained(folder), AutoProcessor.from_pretrained(folder)


@pytest.mark.parametrize("micro", [4, 3, 1])
def test_the_loss_is_that_of_transformers(given, tmp_path, micro):
    """However the rows with no image, one and three share a micro-batch."""
    train(
        configured(given, tmp_path / "run", f"training.micro_batch_size={micro}"), stop_at=1, progress=False
    )
    expected = their_loss(*loaded(given / "model"), given / "samples")
    assert Runs(tmp_path, None, None).column("run") == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_a_run_resumes_on_lightning_and_is_exported(given, tmp_path, lora):
    runs, samples = Runs(tmp_path, None, None), given / "samples"
    same = f"model.lora={lora}", f"data.validation={samples}", "training.batch_size=3"
    train(configured(given, tmp_path / "whole", *same), progress=False)
    train(configured(given, run := tmp_path / "run", *same), stop_at=1, progress=False)
    train(configured(given, run, *same, "backend=lightning"), progress=False)
    assert runs.column("run") == runs.column("whole")
    loss = evaluate(run, samples)["loss"]
    assert loss == pytest.approx(runs.column("run", "eval_loss")[-1], abs=1e-5)
    assert loss < their_loss(*loaded(given / "model"), samples) - 0.1
    export(run, tmp_path / "hf", format="hf")
    assert their_loss(*loaded(tmp_path / "hf"), samples) == pytest.approx(loss, abs=1e-4)
    if lora != "null":
        export(run, tmp_path / "peft", format="peft")
        model = PeftModel.from_pretrained(loaded(given / "model")[0], tmp_path / "peft")
        processor = AutoProcessor.from_pretrained(tmp_path / "peft")
        assert their_loss(model, processor, samples) == pytest.approx(loss, abs=1e-4)


def test_plain_text_reaches_a_template_that_expects_parts(given, tmp_path):
    model, processor = loaded(given / "model")
    ids = model.generate(input_ids=torch.tensor([[7, 11, 12, 2, 8]]), max_new_tokens=6, do_sample=False)
    reply = "".join(generate(given / "model", "11 12", max_tokens=6, temperature=0, backend="torch"))
    assert reply.split() == processor.decode(ids[0, 5:], skip_special_tokens=True).split() != []
    (chats := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat("11 12", "13")}))
    [[row]] = describe_data(
        configured(given, tmp_path / "run", f"data.train={chats}"), progress=False
    ).samples
    assert row == [("7 11 12 </s> 8", False), ("13 </s>", True)]


def test_data_shows_what_is_held_out_and_dropped(given, tmp_path):
    settings = "data.seq_len=16", "data.overlong=drop", "data.validation_fraction=0.3"
    config = configured(given, tmp_path / "run", *settings)
    facts = describe_data(config, progress=False).facts
    assert (facts["documents"], facts["targets"], facts["validation"]["targets"]) == (2, 5, 2)
    assert facts["dropped_by_reason"] == {"longer than a row": 1}


def test_what_the_template_leaves_out_is_refused_unless_it_is_dropped_on_purpose(given, tmp_path):
    file = write_samples(tmp_path / "samples", CONVERSATIONS) / "samples.json"
    samples = json.loads(file.read_text())
    samples[1] |= {"system": "50", "tools": [{"name": "look"}]}
    file.write_text(json.dumps(samples))

    def documents(*overrides):
        config = configured(given, tmp_path / "run", f"data.train={file.parent}", *overrides)
        return describe_data(config, progress=False).facts["documents"]

    with pytest.raises(InputError, match=r"Sample 1 of .* leaves out the tool `look`. Set `data.drop=tools`"):
        documents()
    assert (documents("data.drop=[tools, system]"), documents("data.drop=records")) == (4, 3)


def test_a_changed_image_is_other_data(given, tmp_path):
    samples = write_samples(tmp_path / "samples", CONVERSATIONS)
    config = configured(given, tmp_path / "run", f"data.train={samples}")
    train(config, stop_at=1, progress=False)
    Image.new("RGB", (64, 48), "white").save(samples / "red.png")
    with pytest.raises(InputError, match=r"`data.train`: .* is not what"):
        train(config, progress=False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.isolate_documents=false"], "`data.isolate_documents` does not work on conversations with"),
        (["data.overlong=truncate"], "`data.overlong: truncate` does not work"),
        (["data.overlong=error", "data.seq_len=16"], "Sample 3 of .* is longer than a row"),
        (["data.seq_len=2"], "nothing to learn from.* Raise `data.seq_len`"),
    ],
)
def test_what_images_lack_is_refused(given, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        train(configured(given, tmp_path / "run", *overrides), progress=False)


def test_a_built_in_model_takes_no_images(given, runs):
    with pytest.raises(InputError, match=r"need `model.type: transformers`"):
        runs.train("run", f"data.train={given / 'samples'}")


def test_added_tokens_are_refused_with_images(given, tmp_path):
    with pytest.raises(InputError, match=r"`model.add_tokens` does not reach the processor"):
        train(configured(given, tmp_path / "run", "model.add_tokens=<tool>"), progress=False)


def test_images_take_a_built_in_family_to_transformers(given, bases, text, tmp_path):
    settings = "model.type=null", f"model.pretrained={bases['gemma3+images']}"
    assert configured(given, tmp_path, *settings).model.type == "transformers"
    assert configured(given, tmp_path, *settings, f"data.train={text}").model.type == "gemma3"
