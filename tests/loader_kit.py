"""Tokenizers, a processor and data for the tests of the Hugging Face loaders."""

import itertools
import json

from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

A = [{"token_ids": [10, 11, 12]}, {"token_ids": [20, 21]}, {"token_ids": [30, 31, 32, 33]}]
CASE_1 = [([10, 11, 12, 2], [11, 12, 2, 20]), ([20, 21, 2, 30], [21, 2, 30, 31])]
CASE_9 = {
    "input_ids": [[10, 11, 12, 2, 20, 21, 2, 30]],
    "targets": [[11, 12, 2, 20, 21, 2, 30, 31]],
    "cu_seqlens": [[0, 4, 7, 8]],
}
FIM = {90: "<fim_prefix>", 91: "<fim_middle>", 92: "<fim_suffix>"}
BARE = "{% for m in messages %}{{ m.content }} {% if m.role == 'assistant' %}</s> {% endif %}{% endfor %}"
WITH_IMAGES = (
    "{% for m in messages %}{{ 7 if m.role == 'user' else 8 }} {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}</s> {% endfor %}"
    "{% if add_generation_prompt %}8 {% endif %}"
)


def numbers(words=FIM, *, template=None, pad="<pad>", adds_bos=True):
    """A number's id is itself. Pad is 0, BOS 1 and EOS 2."""
    words = {one: str(one) for one in range(100)} | {0: "<pad>", 1: "<s>", 2: "</s>", 3: "<unk>"} | words
    backend = Tokenizer(models.WordLevel({word: one for one, word in words.items()}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": pad}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def chat(*turns):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]


def lists(batch):
    return {key: value if isinstance(value, int) else value.tolist() for key, value in batch.items()}


def take(batches, count=None):
    return [lists(batch) for batch in itertools.islice(batches, count)]


def pairs(batches):
    """All rows, in a fixed order."""
    return sorted(row for one in take(batches) for row in zip(one["input_ids"], one["targets"], strict=True))


def training(tokenizer, data, **changes):
    """The arguments of `create_train_batches`."""
    common = {"seed": 0, "tokenizer": tokenizer, "block_size": 4, "content_field": "text"}
    return common | {"dataset_path": data, "fim_rate": 0, "fim_spm_rate": 0, "micro_batch_size": 1} | changes


def validation(tokenizer, data, **changes):
    """The arguments of `create_validation_batches`."""
    arguments = training(tokenizer, data, **{"accelerator": None, "micro_batch_size": 2} | changes)
    return {"dataset": arguments.pop("dataset_path")} | arguments


def save_processor(folder, image_seq_len=2):
    """SmolVLM's kind. An image becomes one tile of 8 x 8, and the tokens 81 82 80 80 81."""
    from transformers import Idefics3Processor
    from transformers.models.idefics3 import Idefics3ImageProcessor

    words = {80: "<image>", 81: "<fake_token_around_image>", 82: "<global-img>", 83: "<end_of_utterance>"}
    tokenizer = numbers(words, adds_bos=False)
    tokenizer.add_tokens(list(words.values()), special_tokens=True)
    size = {"longest_edge": 8}
    images = Idefics3ImageProcessor(size=size, max_image_size=size, do_image_splitting=False)
    processor = Idefics3Processor(images, tokenizer, image_seq_len=image_seq_len, chat_template=WITH_IMAGES)
    processor.save_pretrained(folder)
    return folder


def write_samples(folder, conversations, sources=None):
    """A turn is a list of texts and of images, such as `red.png`, which are made in that colour."""

    def part(word):
        if not word.endswith(".png"):
            return {"type": "text", "text": word}
        Image.new("RGB", (64, 48), word.removesuffix(".png")).save(folder / word)
        return {"type": "image", "image": word}

    folder.mkdir(exist_ok=True)
    samples = [{"conversation": chat(*([*map(part, turn)] for turn in turns))} for turns in conversations]
    for sample, source in zip(samples, sources or (), strict=False):
        sample["source"] = source
    (folder / "samples.json").write_text(json.dumps(samples))
    (folder / "manifest.json").write_text(json.dumps({"sample_count": len(samples)}))
    return folder


def assert_packed_is_as_alone(model, batch, tolerance):
    """By both recipes: positions without a cache or a mask, and positions with an additive mask."""
    import torch

    ids, segments, positions = batch["input_ids"], batch["segment_ids"], batch["position_ids"]
    assert len(ids) > 1 and segments.max() > 1 and segments.min() == 0
    allowed = (segments[:, :, None] == segments[:, None, :]).tril()[:, None]
    mask = torch.where(allowed, 0, torch.finfo(torch.float32).min)
    with torch.no_grad():
        recipes = [{"use_cache": False}, {"attention_mask": mask}]
        packed = [model.eval()(ids, position_ids=positions, **recipe).logits for recipe in recipes]
        for row, numbers in enumerate(segments):
            for number in range(1, numbers.max() + 1):
                alone = model(ids[row, numbers == number][None]).logits[0]
                for logits in packed:
                    assert (logits[row, numbers == number] - alone).abs().max() < tolerance
