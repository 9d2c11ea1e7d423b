"""Runs `export` with `--verify`, and keeps what it says."""

import re
from dataclasses import dataclass

from unified_trainer.jobs.export.export import export
from unified_trainer.utils.errors import RunError

LORA = "model.lora={rank: 4}"
OTHER_TEMPLATE = (
    "{% for one in messages %}<s>{{ one.role }}\n{{ one.content | trim }}</s>\n{% endfor %}<s>assistant\n"
)
"""It differs from the tiny models' only on untidy text."""


@dataclass
class Report:
    lines: list[str]
    error: str | None

    @property
    def text(self):
        return "\n".join(self.lines)

    def row(self, consumer):
        """The first word of each cell: the ids, the log-probabilities and the stop tokens."""
        line = next(line for line in self.lines if line.startswith(f"{consumer}  "))
        return [cell.split()[0] for cell in re.split(r" {2,}", line)[1:]]


RIGHT = ["same", "within", "same"]
WRONG = {
    "template": ["DIFFER", "within", "same"],
    "rotary base": ["same", "DIFFER", "same"],
    "stop token": ["same", "within", "DIFFER"],
}


def verified(model, out, **options):
    lines = []
    try:
        export(model, out, verify=True, say=lines.append, **options)
    except RunError as error:
        return Report(lines, str(error))
    return Report(lines, None)
