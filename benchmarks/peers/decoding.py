"""One contender of `generation.py`, run as `decoding.py CONTENDER DATA MODEL ROWS PROMPTS TOKENS`.

It decodes the same prompts twice, and prints the seconds of each pass and the tokens. Nothing ends a sample
early.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from unified_trainer.generation.batching import Request
from unified_trainer.generation.sampling import Sampler
from unified_trainer.jobs.model_loading import load_engine
from unified_trainer.jobs.prompting import prompter_of
from unified_trainer.model_io.loading import open_model
from unified_trainer.utils.allocator import tune_gc, tune_malloc

Decode = Callable[[list[list[int]]], list[list[int]]]
CONTENDER, DATA, MODEL = sys.argv[1:4]
ROWS, PROMPTS, TOKENS = map(int, sys.argv[4:])


def ours(backend: str) -> Decode:
    generator = prompter.generator(load_engine(saved, backend, ema=False).decoder, Sampler(), ROWS)
    return lambda prompts: [one.tokens for one in generator.complete(Request(x, TOKENS) for x in prompts)]


def transformers(cache: str) -> Decode:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def batch(prompts: list[list[int]]) -> list[list[int]]:
        longest = max(map(len, prompts))
        ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
        options = {"max_new_tokens": TOKENS, "do_sample": False, "cache_implementation": cache}
        return model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **options)[:, longest:].tolist()

    return lambda prompts: [x for at in range(0, len(prompts), ROWS) for x in batch(prompts[at : at + ROWS])]


def mlx_lm() -> Decode:
    import unified_trainer_mlx.backend  # noqa: F401  (It links MLX to OpenBLAS.)

    # isort: split
    import mlx.core as mx
    from mlx_lm import batch_generate, load

    model, tokenizer = load(str(saved.folder))
    model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    tokenizer.eos_token_ids.clear()
    options = {"completion_batch_size": ROWS, "prefill_batch_size": min(ROWS, 8), "return_token_ids": True}
    return lambda prompts: batch_generate(model, tokenizer, prompts, max_tokens=TOKENS, **options).token_ids


tune_malloc()  # The settings of our command line, so that they give us no edge.
tune_gc()
saved = open_model(Path(MODEL))
prompter = prompter_of(saved)
questions = [json.loads(line)["question"] for line in Path(DATA).read_text().splitlines()[:PROMPTS]]
PEERS = {
    "dynamic": partial(transformers, "dynamic"),
    "static": partial(transformers, "static"),
    "mlx-lm": mlx_lm,
}
decode, seconds = PEERS.get(CONTENDER, partial(ours, CONTENDER))(), []
for _ in range(2):
    start = time.perf_counter()
    tokens = decode([prompter.of_text(question).tokens for question in questions])
    seconds.append(time.perf_counter() - start)
print(json.dumps({"seconds": seconds, "tokens": tokens}))
