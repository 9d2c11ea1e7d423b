"""A model's layers and blocks as plain data. Each backend builds a native module from each of these.

A layer's `name` is that of its module within its parent, so the tensors get their upstream names.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, Protocol

from unified_trainer.models.parameter import Initializer, Parameter
from unified_trainer.models.rope import Rope

INIT_STD = 0.02


@dataclass(frozen=True, kw_only=True)
class Activations:
    """How many numbers a layer's forward pass makes for each token, by what the backward pass wants of them.

    They are in the run's precision. A backend's `Footprint` says which of them it keeps.
    """

    needed: int = 0
    """Read to differentiate the steps that are not linear."""
    in_fp32: int = 0
    """Needed too, but fp32 in every precision, as the residual stream is."""
    inputs: int = 0
    """Read only for the gradients of matrices, and quick to compute again."""
    passing: int = 0
    """Intermediate results, which a fused or hand-written backward pass does without."""
    recurrence: int = 0
    """Kept in fp32 if a recurrence is differentiated as it is written, without a kernel."""
    score_heads: int = 0
    """The heads that have a score for each pair of tokens."""


class Layer(Protocol):
    @property
    def name(self) -> str: ...

    def parameters(self) -> list[Parameter]:
        """Return the parameters in the order of the forward pass, named relative to this layer."""


class FeedForward(Layer, Protocol):
    """The second layer of a block, such as an MLP. A `Mixer` needs its methods too."""

    def activations(self) -> Activations:
        """Return what it computes for each token. The norm before it counts its input."""


class Mixer(FeedForward, Protocol):
    """A layer that mixes information between tokens, such as attention."""

    @property
    def head_size(self) -> int: ...

    def mixing_flops(self, seq_len: int) -> int:
        """Return the forward operations for each token, beyond those of its matrices."""

    def can_share_prefix(self, seq_len: int) -> bool:
        """Return whether the documents of a row can all read one copy of their common start."""


def parameters_of(*layers: Layer | None, within: str = "") -> list[Parameter]:
    """Return the parameters of these layers, each under its layer's name and the path `within`."""
    return [
        replace(parameter, name=f"{within}.{layer.name}.{parameter.name}".removeprefix("."))
        for layer in layers
        if layer is not None
        for parameter in layer.parameters()
    ]


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int
    bias: bool = False
    std: float = INIT_STD
    initializer: Initializer | None = None

    def parameters(self) -> list[Parameter]:
        weight = Parameter("weight", (self.outputs, self.inputs), std=self.std, initializer=self.initializer)
        return [weight, Parameter("bias", (self.outputs,))] if self.bias else [weight]


@dataclass(frozen=True)
class Embedding:
    name: str
    count: int
    width: int
    std: float = INIT_STD
    initializer: Initializer | None = None

    def parameters(self) -> list[Parameter]:
        return [Parameter("weight", (self.count, self.width), std=self.std, initializer=self.initializer)]


@dataclass(frozen=True)
class Norm:
    name: str
    width: int
    eps: float
    kind: Literal["rms", "layer"] = "rms"
    initial_scale: float = 1.0

    def parameters(self) -> list[Parameter]:
        weight = Parameter("weight", (self.width,), mean=self.initial_scale)
        return [weight] if self.kind == "rms" else [weight, Parameter("bias", (self.width,))]

    def activations(self) -> Activations:
        return Activations(in_fp32=self.width, inputs=self.width, passing=self.width)


@dataclass(frozen=True)
class Attention:
    """Causal self-attention, in which a group of query heads may share one head of keys and values."""

    name: str
    width: int
    _: KW_ONLY
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None = None
    window: int | None = None
    """The size of the sliding window, the current token included. None is full attention."""
    qk_norm_eps: float | None = None
    """If set, each head's queries and keys go through an RMS norm."""
    qkv_bias: bool = False
    output_bias: bool = False
    output_std: float = INIT_STD
    fused_name: str | None = None
    """If set, one projection of this name gives the queries, keys and values."""
    output_name: str = "o_proj"

    def projections(self) -> list[Linear]:
        """Return the projections into the heads, and then the one out of them."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        if self.fused_name:
            sizes = {self.fused_name: sum(sizes.values())}
        inputs = [Linear(name, self.width, size, self.qkv_bias) for name, size in sizes.items()]
        return [*inputs, Linear(self.output_name, queries, self.width, self.output_bias, self.output_std)]

    def norms(self) -> list[Norm]:
        if self.qk_norm_eps is None:
            return []
        return [Norm(name, self.head_size, self.qk_norm_eps) for name in ("q_norm", "k_norm")]

    def parameters(self) -> list[Parameter]:
        *inputs, output = self.projections()
        return parameters_of(*inputs, *self.norms(), output)

    def activations(self) -> Activations:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return Activations(
            needed=2 * queries + 2 * keys,  # Queries, keys, values and the result
            in_fp32=0 if self.qk_norm_eps is None else queries + keys,
            inputs=queries,  # The result, with its heads side by side
            passing=self.width + (queries + keys if self.rope else 0),
            score_heads=self.heads,
        )

    def mixing_flops(self, seq_len: int) -> int:
        """Count the scores and their weighted sum over the whole window, as is the custom."""
        return 4 * self.heads * self.head_size * min(seq_len, self.window or seq_len)

    def can_share_prefix(self, seq_len: int) -> bool:
        return self.window is None or self.window >= seq_len  # A window would count other documents' tokens.


@dataclass(frozen=True)
class MLP:
    """`down(gelu(up(x)))`, or if it is `gated`, `down(silu(gate(x)) * up(x))`."""

    name: str
    width: int
    inner_width: int
    _: KW_ONLY
    gated: bool
    bias: bool = False
    down_std: float = INIT_STD
    up_name: str = "up_proj"
    down_name: str = "down_proj"

    def projections(self) -> list[Linear]:
        names = ["gate_proj", self.up_name] if self.gated else [self.up_name]
        inputs = [Linear(name, self.width, self.inner_width, self.bias) for name in names]
        return [*inputs, Linear(self.down_name, self.inner_width, self.width, self.bias, self.down_std)]

    def parameters(self) -> list[Parameter]:
        return parameters_of(*self.projections())

    def activations(self) -> Activations:
        inner = self.inner_width
        return Activations(
            needed=2 * inner if self.gated else inner, inputs=inner, passing=inner + self.width
        )


@dataclass(frozen=True)
class Block:
    """`x += mixer(mixer_norm(x))`, and then `x += ffn(ffn_norm(x))`."""

    mixer_norm: Norm
    mixer: Mixer
    ffn_norm: Norm
    ffn: FeedForward
    embedding_norm: Norm | None = None
    """A norm of the embeddings whose tensors lie in this block, the first. It runs before the block."""

    def layers(self) -> list[Layer]:
        layers = (self.embedding_norm, self.mixer_norm, self.mixer, self.ffn_norm, self.ffn)
        return [layer for layer in layers if layer is not None]

    def activations(self) -> list[Activations]:
        return [layer.activations() for layer in (self.mixer_norm, self.mixer, self.ffn_norm, self.ffn)]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A whole language model: embeddings, a stack of blocks, a last norm and the head."""

    body_name: str
    """The module that holds all but the head. If it is empty, the model holds them itself."""
    embedding: Embedding
    position_embedding: Embedding | None = None
    blocks_name: str
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: Linear | None
    """None ties the head to the embedding."""
    dropout: float

    def block_parameters(self) -> list[Parameter]:
        path = f"{self.body_name}.{self.blocks_name}"
        return [
            parameter
            for index, block in enumerate(self.blocks)
            for parameter in parameters_of(*block.layers(), within=f"{path}.{index}")
        ]

    def parameters(self) -> list[Parameter]:
        return [
            *parameters_of(self.embedding, self.position_embedding, within=self.body_name),
            *self.block_parameters(),
            *parameters_of(self.final_norm, within=self.body_name),
            *parameters_of(self.head),
        ]

    def output_names(self) -> list[str]:
        """Return the names of `LanguageEngine.outputs`, in order."""
        return ["embedding", *(f"block {index}" for index in range(len(self.blocks))), "logits"]
