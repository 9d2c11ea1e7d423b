"""The tokens of pairs, and which of them are trained, beside those that TRL's `DPOTrainer` prepares."""

import datasets
import numpy as np
import pytest
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, DPOTrainer

from documents import write_jsonl
from unified_trainer.config.data import DataConfig
from unified_trainer.data.corpus import open_corpus
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.tokenizing.loading import load_tokenizer

pytestmark = pytest.mark.slow
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TALK = "\n\nHuman: When is low tide?\n\nAssistant:"
REPLIES = [
    ("At six.", "No idea."),
    ("It is at six.", "It isn't."),
    ("\n1. Wait", " 六時 🌊"),
    ("Six", "Six!"),
]


def say(*texts, first=0):
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts, first)]


ASKED = [{"role": "system", "content": "Be brief."}, *say("Hi", "Hello!", "When is low tide?")]


def pairs_of(side, replies=REPLIES, **columns):
    return [{**columns, "chosen": side(chosen), "rejected": side(rejected)} for chosen, rejected in replies]


CASES = {
    "messages": (pairs_of(lambda text: say(text, first=1), prompt=ASKED), {}),
    "the template's own system message": (pairs_of(lambda text: say(text, first=1), prompt=say("Tide?")), {}),
    "whole conversations": (pairs_of(lambda text: [*ASKED, *say(text, first=1)]), {}),
    "texts": (pairs_of(str, prompt="Low tide:\n"), {"chat_template": "none"}),
    "texts that merge": (pairs_of(str, prompt="Low tide is "), {"chat_template": "none"}),
    "texts with their end": (pairs_of("{}<|im_end|>".format, prompt="Tide?"), {"chat_template": "none"}),
    "whole texts": (pairs_of(f"{TALK} {{}}".format, REPLIES[:2]), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_tokens_and_targets_are_those_of_trl(case, tmp_path):
    records, settings = CASES[case]
    config = DataConfig(train=write_jsonl(tmp_path / "a.jsonl", records), cache_dir=tmp_path, **settings)
    rows = open_corpus(SourceReader(config, load_tokenizer(INSTRUCT, []), 0, reads_pairs=True))[0][0].rows
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, reference = (LlamaForCausalLM(LlamaConfig(vocab_size=49152, **sizes)) for _ in range(2))
    trainer = DPOTrainer(
        model,
        reference,
        DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=AutoTokenizer.from_pretrained(INSTRUCT),
    )
    for sides, theirs in zip(rows.segments(np.arange(len(rows))), trainer.train_dataset, strict=True):
        for side, reply in zip(sides, (theirs["chosen_ids"], theirs["rejected_ids"]), strict=True):
            assert side.tokens.tolist() == theirs["prompt_ids"] + reply
            assert side.trained.tolist() == [0] * len(theirs["prompt_ids"]) + [1] * len(reply)
