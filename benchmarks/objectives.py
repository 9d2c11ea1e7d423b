"""The seconds of a step and the peak memory of DPO and GRPO with LoRA, beside TRL.

    python benchmarks/objectives.py

Every contender makes two steps on the same records, in a process of its own, in fp32, with the same adapter
and our allocator settings. The second step is timed. If the reference has scored DPO's pairs before the first
step, all of that time is added. GRPO's step includes its sampling.
"""

import json
import random
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from report import HERE, interleave, parser_for, print_heading, print_row, print_table, ratio, run

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = ((85, 95, 110), (115, 120, 105), (95, 80, 90), (105, 105, 95))
"""The tokens of each prompt, chosen reply and rejected reply."""
PROMPT_TOKENS, MAX_TOKENS = 96, 64
WORDS = ("river", "king", "garden", "winter", "horse", "bread", "window", "letter", "market", "stone")
"""After a space, each is one token."""
OURS = {"dpo": {"rows": 1}, "grpo": {}}
TRL = {"dpo": {"rows": 1, "precompute_ref_log_probs": True}, "grpo": {"rows": 4}}
"""Its fastest options on a CPU."""


class Measure(NamedTuple):
    seconds: float
    peak_mib: float
    sampled_tokens: int


def message(role: str, start: str, words: int) -> list[dict[str, str]]:
    return [{"role": role, "content": " ".join([start, *random.choices(WORDS, k=max(words, 1))])}]


def prompt(tokenizer: PreTrainedTokenizerBase, tokens: int) -> list[dict[str, str]]:
    """Return a chat of so many tokens, the template's included, which asks for a long reply."""
    ask = partial(message, "user", "Write a very long story, of ten chapters, with these words:")
    shortest = tokenizer.apply_chat_template(ask(1), add_generation_prompt=True, return_dict=False)
    return ask(1 + tokens - len(shortest))


def records_for(kind: str, shrink: int) -> list[dict[str, Any]]:
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    if kind == "grpo":
        return [{"prompt": prompt(tokenizer, PROMPT_TOKENS // shrink)}]
    return [
        {
            "prompt": prompt(tokenizer, asked // shrink),
            "chosen": message("assistant", "Once", chosen // shrink - 2),
            "rejected": message("assistant", "Never", rejected // shrink - 2),
        }
        for asked, chosen, rejected in PAIRS
    ]


def measure(side: str, kind: str, data: Path, max_tokens: int, options: dict[str, Any]) -> Measure:
    output, peak = run(HERE / "peers" / f"{side}_objectives.py", kind, data, max_tokens, json.dumps(options))
    [(_, seconds, tokens)] = [line.split() for line in output.splitlines() if line.startswith("result ")]
    print(f"{kind}, {side}: {float(seconds):.1f} s, {peak:,.0f} MiB", file=sys.stderr, flush=True)
    return Measure(float(seconds), peak, int(tokens))


def compare(kind: str, data: Path, max_tokens: int, rounds: int, trl_options: dict[str, Any]) -> None:
    sides = {"our": OURS[kind], "trl": trl_options}
    contenders = {side: partial(measure, side, kind, data, max_tokens, own) for side, own in sides.items()}
    results = interleave(contenders, rounds).values()
    seconds, peaks, tokens = ([[one[at] for one in own] for own in results] for at in range(3))
    if tokens[0] != tokens[1]:
        sys.exit(f"The work differs: we sampled {tokens[0]} tokens, and TRL {tokens[1]}.")
    print_row(
        kind.upper(),
        *(f"{statistics.median(own):.1f}" for own in seconds),
        ratio(seconds[1], seconds[0]),
        *(f"{statistics.median(own):,.0f}" for own in peaks),
        ratio(*peaks),
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=TRL, default=list(TRL))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--shrink", type=int, default=1, help="divides every length")
    parser.add_argument("--trl", type=json.loads, default={}, help='other options, such as {"rows": 4}')
    options = parser.parse_args()
    print_heading("torch", "transformers", "trl", "peft")
    print_table("Objective", "Ours, s", "TRL, s", "Speed-up", "Ours, peak MiB", "TRL, peak MiB", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for kind in options.only:
            data = Path(folder, f"{kind}.jsonl")
            data.write_text("".join(json.dumps(one) + "\n" for one in records_for(kind, options.shrink)))
            compare(kind, data, MAX_TOKENS // options.shrink, options.rounds, TRL[kind] | options.trl)


if __name__ == "__main__":
    main()
