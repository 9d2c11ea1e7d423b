"""Compares greedy text with Transformers', which takes one prompt at a time and so needs no padding."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from unified_trainer import generate

WORDS = "the loom weaves a long red thread at dawn".split()  # noqa: SIM905
PROMPTS = [" ".join((3 * WORDS)[at % 3 : at % 3 + 1 + 5 * at % 13]) for at in range(18)]
"""More than a batch of 16, of unlike lengths, with common prefixes."""


def their_texts(folder, prompts, max_tokens, *, chat=False):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, texts = AutoTokenizer.from_pretrained(folder), []
    unknown = list(range(len(tokenizer), model.get_output_embeddings().out_features)) or None
    for prompt in prompts:
        if chat:
            turn = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
        else:
            ids = tokenizer(prompt, return_tensors="pt")
        output = model.generate(**ids, max_new_tokens=max_tokens, do_sample=False, suppress_tokens=unknown)
        texts.append(tokenizer.decode(output[0, ids["input_ids"].shape[1] :], skip_special_tokens=True))
    return texts


def our_texts(folder, prompts, max_tokens, backend, batch_size, *, chat=False):
    options = {"backend": backend, "batch_size": batch_size, "chat": chat}
    return generate(folder, prompts, max_tokens=max_tokens, temperature=0, **options)
