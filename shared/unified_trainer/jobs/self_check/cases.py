"""What `doctor --check` tries, how close each result must be, and the form of a result."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from unified_trainer.config.schema import Precision
from unified_trainer.utils.errors import InputError, quoted

ROWS, ROW_LENGTH = 2, 640
"""A row is longer than the blocks in which any backend attends, and ends inside one."""
DOCUMENT_LENGTHS = (400, 300, 200, 150, 100, 70, 21)
"""Lengths that pack into `ROWS` rows, with some padding. So each step sees them all, packed or not."""
CHUNK_LENGTH = 256
"""A row then has three chunks. The last is shorter, and documents cross their borders."""
PAIR_LENGTHS = ((530, 12, 20), (70, 30, 8))
"""The prompt and the two replies of each pair. One prompt crosses the end of a block of attention."""

_DECODER = {"layers": 2, "width": 64, "ffn_width": 64, "context_length": ROW_LENGTH}
_GROUPED = {"heads": 4, "kv_heads": 2, "head_size": 64}
_WINDOWED = {"full_layers": [1], "sliding_window": 24}
_GEMMA4 = {"layers": 3, "shared_kv_layers": 1, "global_head_size": 128, "layer_input_width": 16, "experts": 4}
_DELTA_NET = {"full_layers": [1], "linear_heads": 2, "linear_key_heads": 1}
_ALL_ACTIVE = {"experts": 2, "active_experts": 2}
"""Settings that use every expert. In half precision, rounding would decide a router's near ties."""
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"type": "llama", **_DECODER, **_GROUPED},
    "smollm3": {"type": "smollm3", **_DECODER, **_GROUPED, "nope_layers": [0], "sliding_window": 24},
    "gpt2": {"type": "gpt2", **_DECODER, "heads": 1},
    "rwkv7": {"type": "rwkv7", "layers": 2, "width": 128, "ffn_width": 64, "head_size": 64},
    "granite": {"type": "granite", **_DECODER, **_GROUPED, "residual_multiplier": 0.5, "logits_scaling": 2},
    "gemma3": {"type": "gemma3", **_DECODER, **_GROUPED, **_WINDOWED, "logit_cap": 10},
    "gemma4": {"type": "gemma4", **_DECODER, **_GROUPED, **_WINDOWED, **_GEMMA4},
    "qwen3_moe": {"type": "qwen3_moe", **_DECODER, **_GROUPED, "experts": 4},
    "qwen3_5": {"type": "qwen3_5", **_DECODER, **_GROUPED, **_DELTA_NET},
    "qwen3_5_moe": {"type": "qwen3_5_moe", **_DECODER, **_GROUPED, **_DELTA_NET, **_ALL_ACTIVE},
    "gpt_oss": {"type": "gpt_oss", **_DECODER, **_GROUPED, **_WINDOWED, **_ALL_ACTIVE},
}
"""The `model` sections. The window is short, so that one token too many in it shows even in bf16."""
WKV7 = "wkv7"
"""In the place of a model, this stands for each path of RWKV-7's recurrence by itself."""


class Case(NamedTuple):
    """One small run: a model, with its precision, its adapter and its objective."""

    model: str
    precision: Precision
    lora: bool = False
    compiled: bool | Literal["auto"] = False
    packed: bool = True
    """False gives each document a row of its own, and each reply its own copy of the prompt."""
    on_cpu: bool = True
    """False for one that is tried only on an accelerator, since a CPU would take too long over it."""
    bits: int | None = None
    """With `lora`, the bits to which the base is quantized."""
    objective: Literal["dpo", "distill", "grpo"] | None = None
    chunked: bool = False
    """True computes its rows in chunks of at most `CHUNK_LENGTH` tokens."""

    def __str__(self) -> str:
        how = [
            f"qlora{self.bits}" if self.bits else "lora" if self.lora else "full",
            {True: "compiled", False: "eager", "auto": "auto"}[self.compiled],
        ]
        if not self.packed:
            how.append("unpacked")
        if self.chunked:
            how.append("chunked")
        name = " ".join([self.model, self.precision, *([] if self.model == WKV7 else how)])
        return f"{self.objective} {name}" if self.objective else name

    @property
    def reference(self) -> "Case":
        """The case that a CPU trains for comparison."""
        return Case(self.model, "fp32", self.lora, packed=False, bits=self.bits, objective=self.objective)


TEACHER = Case("gemma3", "fp32", lora=True, bits=4)
"""The model that distillation learns from, which is of another family than its students."""
CASES = [
    # These have each pair of a precision, LoRA and compilation, and a window in each precision.
    Case("smollm3", "fp32"),
    Case("gpt2", "fp32", lora=True, compiled=True),
    Case("smollm3", "bf16", compiled=True),
    Case("llama", "bf16", lora=True),
    Case("smollm3", "fp16"),
    Case("llama", "fp16", lora=True, compiled=True),
    Case("rwkv7", "fp32", compiled=True),
    Case("rwkv7", "bf16"),
    # The other families run as they do by default, since JAX would take minutes over each uncompiled.
    Case("rwkv7", "fp32", compiled="auto", chunked=True),
    Case("granite", "fp32", lora=True, compiled="auto"),
    Case("gemma3", "bf16", compiled="auto"),
    Case("gemma4", "fp32", compiled="auto"),
    Case("qwen3_moe", "fp32", lora=True, compiled="auto"),
    Case("qwen3_5", "fp32", compiled="auto"),
    Case("qwen3_5_moe", "bf16", lora=True, compiled="auto"),
    Case("gpt_oss", "bf16", compiled="auto"),
    Case("llama", "bf16", lora=True, compiled="auto", bits=4),
    Case("qwen3_moe", "fp32", lora=True, compiled="auto", bits=8),
    # The objectives. The window of smollm3 reaches from each reply into its prompt.
    Case("smollm3", "fp32", compiled="auto", objective="dpo"),
    Case("llama", "bf16", lora=True, compiled="auto", bits=4, objective="dpo"),
    Case("gpt2", "fp32", lora=True, compiled="auto", objective="distill"),
    Case("llama", "bf16", compiled="auto", objective="distill"),
    Case("llama", "fp32", lora=True, compiled="auto", objective="grpo"),
    Case("smollm3", "bf16", compiled="auto", objective="grpo"),
    # An accelerator compiles by default, so it does more of that.
    Case("llama", "bf16", lora=True, compiled=True, on_cpu=False),
    Case("llama", "fp16", lora=True, compiled=True, on_cpu=False, bits=4),
    Case("gpt_oss", "bf16", lora=True, compiled=True, on_cpu=False, bits=4),
    Case("rwkv7", "bf16", compiled=True, on_cpu=False),
    Case("rwkv7", "bf16", compiled=True, on_cpu=False, chunked=True),
    Case("smollm3", "fp32", compiled=True, on_cpu=False),
    Case("qwen3_5_moe", "bf16", compiled=True, on_cpu=False),
    Case("gpt_oss", "bf16", lora=True, compiled=True, on_cpu=False),
    Case(
        "smollm3", "bf16", compiled=True, packed=False, on_cpu=False
    ),  # Such rows have kernels of their own.
    Case("smollm3", "fp16", lora=True, compiled=True, on_cpu=False, objective="dpo"),
    Case("llama", "fp16", lora=True, compiled=True, on_cpu=False, objective="distill"),
    Case("smollm3", "bf16", lora=True, compiled=True, on_cpu=False, bits=4, objective="grpo"),
    Case(WKV7, "fp32"),
    Case(WKV7, "bf16"),
    Case(WKV7, "fp16"),
]


class Tolerance(NamedTuple):
    loss: float
    """The limit for the difference in any step's loss, and in the entropy of GRPO's sampling."""
    tensors: float
    """The limit for the norm of the error in any gradient, update or output, over that tensor's norm."""


TOLERANCES = {"fp32": Tolerance(1e-4, 2e-4), "fp16": Tolerance(2e-3, 1e-2), "bf16": Tolerance(1e-2, 6e-2)}
OPERATOR_SHARE = 0.25
"""The part of a tensor's tolerance that one operator gets, since it rounds far less often than a run."""


class Outcome(NamedTuple):
    """One line of the table."""

    name: str
    status: Literal["ok", "skipped", "DIFFERENT", "FAILED"]
    note: str = ""
    """Why it was skipped or has failed, or what differs."""
    path: str | None = None
    """How attention, or the recurrence, was computed."""
    tokens_per_second: float | None = None
    peak_memory: int | None = None
    peak_is_earlier: bool = False
    """True if an earlier case has set the peak, and the framework cannot reset it."""
    loss_error: float | None = None
    tensor_error: float | None = None
    details: str = ""
    """The traceback, or the last output of a process that has crashed."""


def select(words: str) -> Sequence[Case]:
    """Return the cases whose names have all of these words."""
    wanted = set(words.replace(",", " ").lower().split())
    if cases := [case for case in CASES if wanted <= set(str(case).split())]:
        return cases
    raise InputError(f"`--case` is {words!r}, which fits no case. Take words from one of {quoted(CASES)}.")
