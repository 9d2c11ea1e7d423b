"""Writes small word problems in three forms: chats to imitate, pairs to prefer, and prompts to reward.

    python examples/sums.py [FOLDER]

No sum or difference comes twice in these files, so what is held out has not been seen.
"""

import itertools
import json
import random
import sys
from pathlib import Path

THINGS = ["apples", "books", "coins", "shells", "stamps", "pencils"]
NAMES = ["Ada", "Ben", "Kim", "Luis", "Mia", "Omar"]
COUNTS = {"chats": 64, "pairs": 400, "prompts": 320}


def problem(first: int, second: int, pick: random.Random) -> dict[str, dict[str, object]]:
    """Return one problem as a record for each file. The rejected reply guesses, or goes on and on."""
    name, things, total = pick.choice(NAMES), pick.choice(THINGS), first + second
    change, sign = f"gets {second} more", "+"
    if pick.random() < 0.5:
        first, total, change, sign = total, first, f"loses {second}", "-"
    question = f"{name} has {first} {things} and {change}. How many {things} does {name} have now?"
    right = f"{first} {sign} {second} = {total}, so {name} has {total} {things}."
    guess = f"{name} has about {total + second} {things} now."
    chatter = f"To find out how many {things} {name} has, let's look at the situation step by step."
    wrong = guess if first % 2 else chatter
    return {
        "chats": {"prompt": question, "completion": right},
        "pairs": {"prompt": question, "chosen": right, "rejected": wrong},
        "prompts": {"prompt": question, "answer": total},
    }


def main(folder: Path) -> None:
    pick = random.Random(0)
    numbers = pick.sample(list(itertools.product(range(10, 90), range(1, 11))), sum(COUNTS.values()))
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in COUNTS.items():
        records = (problem(*numbers.pop(), pick)[name] for _ in range(count))
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "sums"))
