"""A model's layers and blocks as plain data. Each backend builds a native module from each of these.

A layer's `name` is that of its module within its parent, so the tensors get their upstream names.
"""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol

from unified_trainer.models.parameter import Initializer, Parameter
from unified_trainer.models.rope import Rope

if TYPE_CHECKING:
    from unified_trainer.models.expert_specs import SideExperts

INIT_STD = 0.02
Activation = Literal["silu", "gelu"]
"""The GELU is its approximation by tanh."""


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
    unfused: int = 0
    """Needed too, unless the whole layer runs as fused kernels, as RWKV-7's do on a CPU."""
    recurrence: int = 0
    """Kept in fp32 if a recurrence is differentiated as it is written, without a kernel."""
    score_heads: int = 0
    """The heads that have a score for each pair of tokens."""
    cached: int = 0
    """Kept for later tokens when decoding."""
    window: int = 0
    """The most tokens for which they are needed, or 0 for all."""
    state: int = 0
    """Kept in fp32 when decoding, not for each token but once for a sequence."""

    def __add__(self, other: "Activations") -> "Activations":
        return Activations(**{name: count + vars(other)[name] for name, count in vars(self).items()})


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

    def can_share_prefix(self) -> bool:
        """Return whether the documents of a row can read one copy of their start without being spread."""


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
    role: Literal["linear", "router"] = "linear"

    def parameters(self) -> list[Parameter]:
        shape = self.outputs, self.inputs
        weight = Parameter("weight", shape, std=self.std, initializer=self.initializer, role=self.role)
        return [weight, Parameter("bias", (self.outputs,))] if self.bias else [weight]


@dataclass(frozen=True)
class Embedding:
    name: str
    count: int
    width: int
    std: float = INIT_STD
    initializer: Initializer | None = None
    scale: float = 1.0
    """Multiplies the rows that are looked up. A tied head takes them as they are."""

    def parameters(self) -> list[Parameter]:
        shape = self.count, self.width
        return [Parameter("weight", shape, std=self.std, initializer=self.initializer, role="embedding")]


@dataclass(frozen=True)
class Norm:
    """A norm over the last axis, in fp32. `rms_plus_one` scales by 1 + weight; `rms_unscaled` has none."""

    name: str
    width: int
    eps: float
    kind: Literal["rms", "rms_plus_one", "rms_unscaled", "layer"] = "rms"
    initial_scale: float = 1.0

    def parameters(self) -> list[Parameter]:
        if self.kind == "rms_unscaled":
            return []
        weight = Parameter("weight", (self.width,), mean=self.initial_scale - (self.kind == "rms_plus_one"))
        return [weight, Parameter("bias", (self.width,))] if self.kind == "layer" else [weight]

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
    qk_norm: Norm | None = None
    """The kind of norm that each head's queries and keys go through."""
    norms_values: bool = False
    """Each head's values go through such a norm too, without a weight."""
    scale: float | None = None
    """The factor on the scores. None is one over the root of the head size."""
    sinks: bool = False
    """Each head has a learned score that takes part in the softmax, and attends to nothing."""
    output_gate: bool = False
    """`q_proj` gives each head a second vector, whose sigmoid multiplies the head's result."""
    values_from_keys: bool = False
    """The values are the keys, before their norm and rotation."""
    stores_kv: str | None = None
    """The name under which the keys and values are carried to later blocks."""
    reuses_kv: str | None = None
    """The name of an earlier block's keys and values, which this layer takes instead of making its own."""
    qkv_bias: bool = False
    output_bias: bool = False
    output_std: float = INIT_STD
    fused_name: str | None = None
    """If set, one projection of this name gives the queries, keys and values."""
    output_name: str = "o_proj"

    @property
    def query_factor(self) -> float:
        """The factor on the queries that gives `scale`, since every kernel divides by the root itself."""
        return 1.0 if self.scale is None else round(self.scale * self.head_size**0.5, 12)

    def projections(self) -> list[Linear]:
        """Return the projections into the heads, and then the one out of them."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        sizes = {"q_proj": 2 * queries if self.output_gate else queries}
        if not self.reuses_kv:
            sizes |= {"k_proj": keys} if self.values_from_keys else {"k_proj": keys, "v_proj": keys}
        if self.fused_name:
            sizes = {self.fused_name: sum(sizes.values())}
        inputs = [Linear(name, self.width, size, self.qkv_bias) for name, size in sizes.items()]
        return [*inputs, Linear(self.output_name, queries, self.width, self.output_bias, self.output_std)]

    def norms(self) -> list[Norm]:
        if self.qk_norm is None:
            return []
        names = ["q_norm"] if self.reuses_kv else ["q_norm", "k_norm"]
        norms = [replace(self.qk_norm, name=name, width=self.head_size) for name in names]
        if self.norms_values and not self.reuses_kv:
            norms.append(Norm("v_norm", self.head_size, self.qk_norm.eps, "rms_unscaled"))
        return norms

    def parameters(self) -> list[Parameter]:
        *inputs, output = self.projections()
        sinks = [Parameter("sinks", (self.heads,), std=INIT_STD)] if self.sinks else []
        return [*parameters_of(*inputs, *self.norms()), *sinks, *parameters_of(output)]

    def activations(self) -> Activations:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        gate = 2 * queries if self.output_gate else 0
        return Activations(
            needed=2 * queries + 2 * keys + gate,  # Queries, keys, values and the result
            in_fp32=sum(queries if norm.name == "q_norm" else keys for norm in self.norms()),
            inputs=queries,  # The result, with its heads side by side
            passing=self.width + (queries + keys if self.rope else 0),
            score_heads=self.heads,
            cached=0 if self.reuses_kv else 2 * keys,
            window=self.window or 0,
        )

    def mixing_flops(self, seq_len: int) -> int:
        """Count the scores and their weighted sum over the whole window, as is the custom."""
        return 4 * self.heads * self.head_size * min(seq_len, self.window or seq_len)

    def can_share_prefix(self) -> bool:
        return True


@dataclass(frozen=True)
class MLP:
    """`down(gelu(up(x)))`, or if it is `gated`, `down(activation(gate(x)) * up(x))`."""

    name: str
    width: int
    inner_width: int
    _: KW_ONLY
    gated: bool
    activation: Activation = "silu"
    bias: bool = False
    down_std: float = INIT_STD
    up_name: str = "up_proj"
    down_name: str = "down_proj"
    fused: bool = False
    """The projection `up_name` gives the gate too, in its first half."""

    def projections(self) -> list[Linear]:
        names = ["gate_proj", self.up_name] if self.gated and not self.fused else [self.up_name]
        outputs = 2 * self.inner_width if self.fused else self.inner_width
        inputs = [Linear(name, self.width, outputs, self.bias) for name in names]
        return [*inputs, Linear(self.down_name, self.inner_width, self.width, self.bias, self.down_std)]

    def parameters(self) -> list[Parameter]:
        return parameters_of(*self.projections())

    def activations(self) -> Activations:
        inner = self.inner_width
        return Activations(
            needed=2 * inner if self.gated else inner, inputs=inner, passing=inner + self.width
        )


@dataclass(frozen=True)
class LayerInput:
    """A block's use of its own embedding e of each token: `x += norm(projection(gelu(gate(x)) * e))`."""

    gate: Linear
    projection: Linear
    norm: Norm

    def activations(self) -> Activations:
        inner, width = self.gate.outputs, self.gate.inputs
        own = Activations(needed=inner, in_fp32=inner + width, inputs=inner + width, passing=2 * width)
        return own + Activations(in_fp32=inner, passing=4 * inner)  # Its share of `LayerEmbedding`


@dataclass(frozen=True)
class LayerEmbedding:
    """Gives all blocks' `LayerInput`: a second embedding, mixed with the normed projection of the first."""

    embedding: Embedding
    projection: Linear
    norm: Norm

    def layers(self) -> list[Layer]:
        return [self.embedding, self.projection, self.norm]


@dataclass(frozen=True)
class Block:
    """`x += mixer(mixer_norm(x))`, and then `x += ffn(ffn_norm(x))`. `BlockMixin.run` has the options."""

    mixer_norm: Norm
    mixer: Mixer
    ffn_norm: Norm
    ffn: FeedForward
    embedding_norm: Norm | None = None
    """A norm of the embeddings whose tensors lie in this block, the first. It runs before the block."""
    _: KW_ONLY
    mixer_output_norm: Norm | None = None
    ffn_output_norm: Norm | None = None
    residual_scale: float = 1.0
    """Multiplies each output that is added to the residual stream."""
    side_experts: "SideExperts | None" = None
    layer_input: LayerInput | None = None
    output_scale_name: str | None = None
    """The name of a stored number, which does not train, that multiplies the block's output."""

    def layers(self) -> list[Layer]:
        own = self.layer_input
        layers = [
            *(
                self.embedding_norm,
                self.mixer_norm,
                self.mixer,
                self.mixer_output_norm,
                self.ffn_norm,
                self.ffn,
            ),
            *(self.side_experts.layers() if self.side_experts else ()),
            self.ffn_output_norm,
            *((own.gate, own.projection, own.norm) if own else ()),
        ]
        return [layer for layer in layers if layer is not None]

    def parameters(self) -> list[Parameter]:
        parameters = parameters_of(*self.layers())
        if self.output_scale_name:
            parameters.append(Parameter(self.output_scale_name, (1,), mean=1, trains=False))
        return parameters

    def activations(self) -> list[Activations]:
        parts = [self.mixer_norm, self.mixer, self.ffn_norm, self.ffn, self.side_experts, self.layer_input]
        outputs = filter(None, (self.mixer_output_norm, self.ffn_output_norm))
        return [
            *(part.activations() for part in parts if part),
            *(replace(norm.activations(), inputs=0) for norm in outputs),  # No matrix reads these.
        ]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A whole language model: embeddings, a stack of blocks, a last norm and the head."""

    body_name: str
    """The module that holds all but the head. If it is empty, the model holds them itself."""
    embedding: Embedding
    position_embedding: Embedding | None = None
    layer_embedding: LayerEmbedding | None = None
    blocks_name: str
    blocks: tuple[Block, ...]
    final_norm: Norm
    head: Linear | None
    """None ties the head to the embedding."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """If set, the logits become `cap * tanh(logits / cap)`."""
    dropout: float

    @cached_property
    def has_experts(self) -> bool:
        return any(parameter.role == "router" for parameter in self.block_parameters())

    def input_layers(self) -> list[Layer]:
        """Return the layers that come before the blocks."""
        layers: list[Layer] = [self.embedding, *filter(None, [self.position_embedding])]
        return layers + (self.layer_embedding.layers() if self.layer_embedding else [])

    def block_parameters(self) -> list[Parameter]:
        path = f"{self.body_name}.{self.blocks_name}"
        return [
            replace(parameter, name=f"{path}.{index}.{parameter.name}".removeprefix("."))
            for index, block in enumerate(self.blocks)
            for parameter in block.parameters()
        ]

    def parameters(self) -> list[Parameter]:
        return [
            *parameters_of(*self.input_layers(), within=self.body_name),
            *self.block_parameters(),
            *parameters_of(self.final_norm, within=self.body_name),
            *parameters_of(self.head),
        ]

    def output_names(self) -> list[str]:
        """Return the names of `LanguageEngine.outputs`, in order."""
        return ["embedding", *(f"block {index}" for index in range(len(self.blocks))), "logits"]
