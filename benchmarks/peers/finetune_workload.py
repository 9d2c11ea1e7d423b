"""The work of `examples/finetune.yaml`, for the peers. A peer is run as `PEER DATA SETUP [MODEL]`."""

import json
import sys
from pathlib import Path

from unified_trainer.utils.allocator import tune_malloc

MODEL = sys.argv[3] if len(sys.argv) > 3 else "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 512
RANK, ALPHA, RATE = 8, 16, 1e-3
EXAMPLES_IN_A_STEP = 4
"""Our two packed rows hold about as many."""

SETUP = sys.argv[2]
CHATS = [
    [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
    for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines())
]

tune_malloc()  # The allocator settings of our command line, so that they give us no edge.
