"""A real Transformers tokenizer that is small enough to make on the spot."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

CHATML = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
"""Without generation tags, as most are."""

PLAIN = (
    "{% for message in messages %}<open>{{ message.role }}\n{{ message.content }}<close>{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
NO_END_OF_TURN = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CUTS_REASONING = PLAIN.replace("message.content", "message.content.split('</think>')[-1]")
JOINS_ARGUMENTS = PLAIN.replace(
    "<close>",
    "{% for call in message.tool_calls %}"
    "{{ call.function.name + call.function.arguments }}{% endfor %}<close>",
)
MARKERS = ("<open>", "<close>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>")
"""The special tokens of those four."""


def byte_pairs(*, template=CHATML, adds_bos=False, extra=("<fim_prefix>", "<fim_middle>", "<fim_suffix>")):
    """BOS is 0, and EOS and pad are both 1."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>", *extra], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["the loom weaves a long red thread at dawn.\n user assistant"], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)
