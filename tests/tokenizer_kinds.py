"""A small tokenizer of each kind that the built-in families publish, and untidy text to try it on."""

import json
import random
import tempfile
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import generate_merges
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = O200K.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
PIECES = (
    *(
        "the",
        "loom",
        "Weaves",
        "THREAD",
        "camelCase",
        "HTTPServer",
        "café",
        "naïve",
        "нить",
        "织机",
        "🧶",
        "ß",
    ),
    *("it's", "WE'LL", "don't", "'d", "1", "22", "333", "4444", "1234567", "3.14", "½", "٣٤", "a1b2"),
    *(" ", " ", " ", " ", "  ", "     ", "\n", "\n\n", " \n ", "\r\n", "\t", "\u00a0", "\u3000"),
    *(".", ",", "...", "!?\n", "://", ".\n/", "(", '"', "_", "\\n", "<", "|>"),
)
UNSEEN = ("warp", "vd", "eaves", "hehe", "3334", "44412", "omthe", "caCase", "rver", "READ", "234", "567")
"""Words that no merge was learnt on. Only `ignore_merges` gives `warp`, and only scores give `vd`."""
MARKS = ("हिन्दी", "q\u0307")
"""Words with combining marks, and none that NFC changes."""
SPECIAL, ADDED = ("<unk>", "<s>", "</s>", "<|stop|>"), ("<think>", "Müller")
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<think>{{ message.role }}\n{{ message.content }}<|stop|>\n"
    "{% endfor %}{% if add_generation_prompt %}<think>assistant\n{% endif %}"
)


def untidy(seed, *more, count=1500):
    """The text starts with a letter, and holds each of `more` too."""
    return "A" + "".join(random.Random(seed).choices([*PIECES, *UNSEEN, *more], k=count))


def _merges(splitter, alphabet=()):
    """Learn merges that cross the ends of words, so that a wrong way to split shows in the ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=list(alphabet), show_progress=False)
    texts = ["".join(random.Random(seed).choices([*PIECES, *MARKS], k=6)) for seed in range(1500)]
    backend.train_from_iterator(texts, trainer)
    model = json.loads(backend.to_str())["model"]
    return list(model["vocab"]), list(map(tuple, model["merges"]))


@cache
def _byte_merges():
    return _merges(splitters.ByteLevel(False, use_regex=False), splitters.ByteLevel.alphabet())


def byte_level(*steps, use_regex=False, whole_words=False, normalizer=None):
    tokens, merges = _byte_merges()
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys([*tokens, "warp"]))}
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    backend.pre_tokenizer = splitters.Sequence([*steps, splitters.ByteLevel(False, use_regex=use_regex)])
    backend.normalizer, backend.decoder = normalizer, decoders.ByteLevel()
    return backend


def by(pattern):
    return splitters.Split(Regex(pattern), "isolated")


@cache
def _character_merges():
    lines = splitters.Split(Regex(r"\n+|[🧶ß]"), "removed")
    return _merges(splitters.Sequence([lines, splitters.Metaspace(prepend_scheme="never", split=False)]))


def sentencepiece(normalizer=None, splitter=None, *, every_merge=True, byte_fallback=True):
    tokens, merges = _character_merges()
    vocabulary = {token: index for index, token in enumerate([*SPECIAL[:3], *BYTES, *tokens, "vd"])}
    if every_merge:  # As Transformers converts a `tokenizer.model`.
        merges = generate_merges(vocabulary, {token: -index for token, index in vocabulary.items()})
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return backend


def _like_gemma(**options):
    spaces = splitters.Split(" ", "merged_with_previous")
    return sentencepiece(normalizers.Replace(" ", "▁"), spaces, **options)


def like_llama2():
    return sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))


KINDS = {
    "gpt-2": lambda: byte_level(use_regex=True),
    "smollm": lambda: byte_level(splitters.Digits(individual_digits=True), use_regex=True),
    "llama-bpe": lambda: byte_level(by(LLAMA3), whole_words=True),
    "dbrx": lambda: byte_level(splitters.Split(Regex(LLAMA3), "removed", invert=True)),
    "qwen2": lambda: byte_level(by(QWEN2), normalizer=normalizers.NFC()),
    "qwen35": lambda: byte_level(by(QWEN35), normalizer=normalizers.NFC()),
    "gpt-4o": lambda: byte_level(by(O200K)),
    "tekken": lambda: byte_level(by(TEKKEN), whole_words=True),
    "llama2": like_llama2,
    "gemma3": _like_gemma,
    "gemma4": lambda: _like_gemma(every_merge=False),
}
"""The byte-level ones go by llama.cpp's names for them."""


def files_of(backend, *, adds_bos=True, template=TEMPLATE, special=SPECIAL, strips=(), **settings):
    """The files that Transformers saves, and a JSON file for each of `settings`."""
    backend.add_special_tokens([AddedToken(x, normalized=False, rstrip=x in strips) for x in special])
    backend.add_tokens([AddedToken(x, normalized=False, rstrip=x in strips) for x in ADDED])
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    with tempfile.TemporaryDirectory() as name:
        PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names).save_pretrained(
            name
        )
        saved = [file for file in Path(name).rglob("*") if file.is_file()]
        files = {file.relative_to(name).as_posix(): file.read_bytes() for file in saved}
    return files | {f"{name}.json": json.dumps(values).encode() for name, values in settings.items()}


def in_transformers(files, folder):
    from transformers import AutoTokenizer

    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return AutoTokenizer.from_pretrained(folder)
