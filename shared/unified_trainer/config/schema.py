"""Every field of a run's config: its type, default, meaning and checks. Models are in `models/`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, Union, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    SerializerFunctionWrapHandler,
    Tag,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from unified_trainer.config.data import PRETRAINED_SEQ_LEN, SEQ_LEN, DataConfig
from unified_trainer.config.evaluation import LOSS, EvaluationConfig
from unified_trainer.config.objective import NextTokenConfig, ObjectiveSection, check_data_for_prompts
from unified_trainer.models import DEFAULT_TYPE, FAMILIES, AnyModelConfig, ModelConfig
from unified_trainer.models.chunk_state import is_recurrent
from unified_trainer.schema.section import FREE, RESOLVED, Section, refuse, with_derived
from unified_trainer.schema.types import (
    Count,
    Duration,
    Epochs,
    Fraction,
    LossScale,
    Names,
    NonNegative,
    NonNegativeInt,
    Period,
    Positive,
    Probability,
    Rate,
    Seed,
    UserPath,
)

Precision = Literal["fp32", "bf16", "fp16"]
Storage = Literal["safetensors", "orbax"]
LoggerName = Literal["tensorboard", "csv", "wandb"]

TOKENIZER_SIZES = {"bytes": range(256, 257), "rwkv_world": range(65530, 65537)}
"""The vocabularies that suit each tokenizer. A new model gets the largest."""


def _default_warmup_steps(settings: dict[str, Any]) -> int | None:
    return 20 if settings.get("warmup_ratio") is None else None


class OptimizerConfig(Section):
    either: ClassVar = ("warmup_steps", "warmup_ratio")

    name: Literal["adamw", "sgd", "muon"] = "adamw"
    """The first two follow torch's definitions, on every backend. [`muon`](training.md#muon) is for the inner
    matrices, and leaves all other parameters to AdamW."""
    learning_rate: NonNegative = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegative = 0.0
    """Applies to matrices, never to biases, norm scales and RWKV-7's low-rank factors and `r_k`. AdamW
    shrinks the weights by rate x decay; SGD adds decay x weight to the gradient."""
    max_grad_norm: Positive | None = 1.0
    """Gradients are scaled down to this global L2 norm. Null turns clipping off."""
    beta1: Probability = 0.9
    """AdamW's decay of the first moment."""
    beta2: Probability = 0.999
    """AdamW's decay of the second moment."""
    eps: Positive = 1e-8
    """AdamW adds this to the root of the corrected second moment."""
    momentum: Probability | None = None
    """The momentum of SGD, where null is none, and of Muon, where null is 0.95."""
    adamw_layers: Names = Field(default_factory=tuple)
    """With `muon`, further layers that AdamW trains, by the ends of their stored names."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """What the rate does after the warm-up. `wsd` stays at the peak, then falls linearly."""
    warmup_ratio: Rate | None = None
    """Instead of `warmup_steps`, the warm-up's share of `schedule_steps`, rounded up. It is counted when the
    run first starts, so making the run longer later does not move the warm-up."""
    warmup_steps: NonNegativeInt | None = Field(default_factory=_default_warmup_steps)
    """Step n of the warm-up has the peak rate x n / `warmup_steps`. Without this or `warmup_ratio`, 20."""
    min_learning_rate: NonNegative = 0.0
    """Where a decay ends, and stays."""
    decay_steps: Count | None = None
    """The length of the final fall of `wsd`. Null is a fifth of `schedule_steps`."""
    schedule_steps: Annotated[Count | None, FREE] = None
    """The step at which a decay ends. Null is the run's length when it first starts, so that making the run
    longer later does not move the rate."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        name, decays = self.name, self.schedule != "constant"
        self._refuse_unused("beta1", "beta2", "eps", unless=name != "sgd", needs="`optimizer.name: adamw`")
        self._refuse_unused("momentum", unless=name != "adamw", needs="`optimizer.name: sgd` or `muon`")
        if self.adamw_layers and name != "muon":
            raise refuse("adamw_layers", "has no effect without `optimizer.name: muon`. Remove it.")
        self._refuse_unused("decay_steps", unless=self.schedule == "wsd", needs="`optimizer.schedule: wsd`")
        self._refuse_unused("min_learning_rate", unless=decays, needs="an `optimizer.schedule` that decays")
        if self.min_learning_rate > self.learning_rate:
            problem = f"is {self.min_learning_rate}, above the peak rate of {self.learning_rate}. Lower it."
            raise refuse("min_learning_rate", problem)
        return self


CHUNK_LENGTH = 4096
"""The length at which RWKV-7 is usually pretrained, so that such rows pay for no second forward pass."""


class TrainingConfig(Section):
    either: ClassVar = ("max_steps", "epochs")

    max_steps: Annotated[Count | None, FREE] = None
    """The last step. Without this or `epochs`, a run is one epoch."""
    epochs: Annotated[Epochs | None, FREE] = None
    """Instead of `max_steps`, the number of passes over the data, such as 3 or 0.25. A fraction is rounded up
    to a whole step."""
    max_time: Annotated[Duration | None, FREE] = None
    """Save and pause after the step in which this time has passed since `train` began: seconds, or as in
    `90s`, `1h30m` or `01:30:00`. The same command then goes on."""
    batch_size: Count = 16
    """Rows in one update, over all devices."""
    micro_batch_size: Annotated[Count | None, FREE] = None
    """Rows on one device at a time, in training and evaluation. Null is all its rows. Without dropout it
    changes only rounding."""
    precision: Annotated[Literal["auto", Precision], FREE] = "auto"
    """[`auto`](training.md#precision) is bf16 on an accelerator that has it, fp16 on an older GPU, and fp32
    on a CPU; a continued run keeps its own. `fp32` is true fp32, without TF32. `bf16` and `fp16` compute in
    that type, and keep the weights and the optimizer's state in fp32."""
    loss_scale: Annotated[LossScale | Literal["dynamic"] | None, FREE] = None
    """A fixed factor on the loss, or `dynamic`. Null is `dynamic` in fp16, and else no scaling."""
    initial_loss_scale: Annotated[LossScale, FREE] = 32768.0
    """Where a dynamic scale starts. A non-finite step halves it, down to 1."""
    loss_scale_growth_interval: Annotated[Count, FREE] = 2000
    """A dynamic scale doubles after this many finite steps in a row."""
    skip_non_finite: bool = True
    """A step whose loss or gradient is not finite changes no weights, optimizer state or EMA."""
    ema_decay: Fraction | None = None
    """Keep a moving average of the weights, in fp32, from the initial ones. `--ema` picks it."""
    jit_compile: Annotated[bool | Literal["auto"], FREE] = "auto"
    """Compile the step. `auto` does on JAX and MLX, and on torch and Lightning on a CUDA device. On MLX it
    leaves RWKV-7 uncompiled where that runs the C++ kernels for a CPU."""
    activation_checkpointing: Annotated[bool, FREE] = False
    """Keep only each block's input, and compute the rest again in the backward pass. It gives the same
    numbers in less memory and more time."""
    chunk_length: Annotated[Count | Literal["auto"] | None, FREE] = "auto"
    """The most tokens of a row that RWKV-7 computes at a time. A [longer row](rwkv7.md#long-rows) is cut
    into chunks, so that memory stays level. `auto` is 4096, or a continued run's own. Null keeps rows whole,
    as all other models do. Without dropout it changes only rounding."""
    check_memory: Annotated[bool, FREE] = True
    """Refuse a run that by [the estimate](watching.md#memory) cannot fit its device. False only warns."""
    log_interval: Annotated[Count, FREE] = 10
    """Steps between rows of `metrics.jsonl`. The last step is logged too."""
    peak_tflops: Annotated[Positive | None, FREE] = None
    """One device's peak in this precision, for a built-in model's [`mfu`](watching.md#where-the-time-goes).
    Null takes that of a known GPU or TPU."""
    profile: Annotated[tuple[Count, Count] | None, FREE] = None
    """The first and last step for the framework's profiler, as in `[10, 12]`. MLX has one only on Metal."""

    @property
    def rows_at_a_time(self) -> int:
        return min(self.micro_batch_size or self.batch_size, self.batch_size)

    @property
    def resolved_precision(self) -> Precision:
        """The precision to compute in. `auto` is fp32 until a job has replaced it."""
        return "fp32" if self.precision == "auto" else self.precision

    @property
    def resolved_chunk_length(self) -> int | None:
        return CHUNK_LENGTH if self.chunk_length == "auto" else self.chunk_length

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scale == "dynamic" or (self.loss_scale is None and self.precision == "fp16")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.profile and self.profile[0] > self.profile[1]:
            raise refuse("profile", f"is {list(self.profile)}, which ends before it starts. Swap the two.")
        tuning = ("initial_loss_scale", "loss_scale_growth_interval")
        needs = "`training.loss_scale: dynamic`"
        if self.precision == "auto" and self.loss_scale is None:  # A config is valid on every device or none.
            needs += " or `training.precision: fp16`"
        self._refuse_unused(*tuning, unless=self.dynamic_loss_scale, needs=needs)
        if self.dynamic_loss_scale and not self.skip_non_finite:
            problem = "is false, but a dynamic loss scale, as fp16 has by default, works by skipping steps."
            raise refuse(
                "skip_non_finite", f"{problem} Set it to true, or `training.loss_scale` to a number."
            )
        return self


class CheckpointConfig(Section):
    save_steps: Annotated[Period, FREE] = 100
    """Steps between checkpoints. The last step is saved too."""
    save_every: Annotated[Duration | None, FREE] = None
    """Also save once this time has passed since the last save. It is written as `training.max_time` is."""
    save_total_limit: Annotated[Count | None, FREE] = None
    """How many checkpoints to keep. The best counts, and it and the newest are never removed."""
    keep_every: Annotated[Count | None, FREE] = None
    """Also save the multiples of this step, and keep them outside the limit."""
    save_async: Annotated[bool, FREE] = False
    """Write in the background, from a copy of the state in host memory."""
    save_optimizer_state: Annotated[bool, FREE] = True
    """False makes smaller checkpoints, from which no run can continue."""
    format: Annotated[Storage, FREE] = "safetensors"
    """What holds the tensors. Only JAX writes `orbax`, and reading it needs the `jax` extra."""
    mirror: Annotated[Annotated[str, Field(min_length=1)] | None, FREE] = None
    """An fsspec URL, such as `s3://bucket/run`. Checkpoints are [copied there](checkpoints.md#a-mirror) in
    the background, and an empty `output_dir` goes on from it."""
    check_handover: Annotated[bool, FREE] = True
    """Refuse to go on from another backend's checkpoint if the model
    [computes something else](own-model.md#a-hand-over-is-checked) here."""
    branch_from: UserPath | None = None
    """Start this run with the weights, optimizer state, step and data position of another's checkpoint."""


class ParallelConfig(Section):
    devices: Annotated[Count, Field(le=2**16)] = 1
    """The number of devices over all machines, which divide each batch. On a CPU they are CPU devices. See
    [Many devices](devices.md)."""
    strategy: Literal["data", "fsdp"] = "data"
    """With `data`, each device holds the whole model. `fsdp` shards the weights, gradients and optimizer
    state over them, on torch, Lightning and JAX. A model of your own is not sharded."""
    shard_size: Count | None = None
    """With `fsdp`, shard within groups of so many devices, such as those of one machine, and replicate across
    the groups. Null is one group of all."""

    @property
    def shard_count(self) -> int:
        """The number of devices that hold one copy of the state between them."""
        return min(self.shard_size or self.devices, self.devices) if self.strategy == "fsdp" else 1

    @property
    def shards(self) -> bool:
        return self.shard_count > 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.shard_size and self.strategy != "fsdp":
            problem = f"is {self.shard_size}, but `parallel.strategy` is data, which shards nothing."
            fix = "Set `parallel.strategy=fsdp`, or `parallel.shard_size=null`."
            raise refuse("shard_size", f"{problem} {fix}")
        if self.shard_size and self.devices > 1 and self.devices % self.shard_size:
            problem = f"is {self.shard_size}, which does not divide `parallel.devices`, {self.devices}."
            fix = "Set it to a divisor, or `parallel.shard_size=null` for one group."
            raise refuse("shard_size", f"{problem} {fix}")
        return self


class WandbConfig(Section):
    project: str = "unified-trainer"
    """The Weights & Biases project."""
    entity: str | None = None
    """The team or user. Null is the account's default."""
    mode: Literal["online", "offline"] | None = None
    """Null follows `WANDB_MODE`, and without it stays offline."""


_UNRESOLVED = "that of model.pretrained"
_FROM_PRETRAINED = ["optimizer.learning_rate", "data.seq_len", "data.tokenizer"]
_FROM_PRETRAINED += ["data.chat_template", "data.chat_template_kwargs"]


def model_type_of(model: Any) -> str:
    """Return the `type` of a `model` section, checked or not."""
    if isinstance(model, UnresolvedModel):
        return _UNRESOLVED
    if isinstance(model, Mapping):
        return str(model.get("type", "custom" if "custom" in model else DEFAULT_TYPE))
    return str(getattr(model, "type", DEFAULT_TYPE))


def names_pretrained(model: Any) -> bool:
    """Return whether a raw `model` section takes its type and sizes from a pretrained model."""
    is_raw = isinstance(model, Mapping) and model_type_of(model) != "custom"
    return is_raw and isinstance(model.get("pretrained"), str | Path)


class UnresolvedModel(BaseModel):
    """A `model` section that names a pretrained model, whose type and sizes have yet to be read from it."""

    model_config = ConfigDict(extra="allow", frozen=True)

    pretrained: UserPath


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A config's origin. Equal configs may differ in this."""

    arguments: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    """The path and the overrides that gave it, for messages."""
    is_resolved: bool = dataclasses.field(default=False, compare=False)
    """False for a config that was built in Python, until `train` reads the files that it names."""


if TYPE_CHECKING:  # Only `jobs.resolve.config` ever meets an `UnresolvedModel`.
    ModelSection = AnyModelConfig
else:
    _SECTIONS = {section.model_fields["type"].default: section for section in get_args(AnyModelConfig)}
    _SECTIONS[_UNRESOLVED] = SkipJsonSchema[UnresolvedModel]
    _MODEL_TYPES = [Annotated[section, Tag(name)] for name, section in _SECTIONS.items()]
    ModelSection = Annotated[Union[*_MODEL_TYPES], Discriminator(model_type_of)]


class RunConfig(Section):
    """The settings of a training run. Building one opens no file; `load_config` and `train` do."""

    version: Literal[1] = 1
    """The version of the config format."""
    backend: Annotated[str, FREE] = "auto"
    """`jax`, `torch`, `lightning` or `mlx`. `auto` keeps a run's own, or else picks the best installed."""
    output_dir: Annotated[UserPath, FREE]
    """The run folder. If it holds a run, `train` continues it."""
    seed: Seed = 42
    """Decides the initial weights, the order of the rows and the dropout masks."""
    data: DataConfig = Field(default_factory=DataConfig)
    model: ModelSection
    objective: ObjectiveSection = Field(default_factory=NextTokenConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    training: TrainingConfig = Field(default_factory=TrainingConfig)
    evaluation: Annotated[EvaluationConfig, FREE] = Field(default_factory=EvaluationConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    parallel: Annotated[ParallelConfig, FREE] = Field(default_factory=ParallelConfig)
    loggers: Annotated[tuple[LoggerName, ...], FREE] = Field(default_factory=tuple)
    """Where metrics go besides `metrics.jsonl`."""
    wandb: Annotated[WandbConfig, FREE] = Field(default_factory=WandbConfig)
    _provenance: Provenance = Provenance()

    @field_validator("loggers", mode="before", json_schema_input_type=list[LoggerName] | str)
    @classmethod
    def _split_names(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @field_validator("model", mode="before")
    @classmethod
    def _defer_pretrained(cls, model: Any, info: ValidationInfo) -> Any:
        return UnresolvedModel(**model) if info.context != RESOLVED and names_pretrained(model) else model

    @field_validator("model")
    @classmethod
    def _fit_vocabulary_to_tokenizer(cls, model: AnyModelConfig, info: ValidationInfo) -> AnyModelConfig:
        if "data" not in info.data or isinstance(model, UnresolvedModel) or model.type == "custom":
            return model
        tokenizer = info.data["data"].tokenizer
        if (sizes := TOKENIZER_SIZES.get(tokenizer)) is None:
            return model  # `resolve_tokenizer` sees to it.
        if tokenizer not in ("bytes", model.own_tokenizer):
            suited = [name for name, family in FAMILIES.items() if family.own_tokenizer == tokenizer]
            problem = f"is {model.type}, but `data.tokenizer: {tokenizer}` is for {', '.join(suited)}."
            raise refuse("type", f"{problem} Change one of them.")
        if "vocab_size" not in model.model_fields_set:
            return model.model_copy(update={"vocab_size": sizes[-1]})
        if model.vocab_size not in sizes and model.pretrained and not model.own_tokenizer:
            problem = f"has {model.vocab_size:,} token ids, so `data.tokenizer: {tokenizer}` does not fit it."
            raise refuse("pretrained", f"{problem} Name the model's own tokenizer, or remove that field.")
        if model.vocab_size not in sizes:
            problem = f"is {model.vocab_size}, but `data.tokenizer: {tokenizer}` needs {sizes[-1]}."
            raise refuse("vocab_size", f"{problem} Change one of them.")
        return model

    @model_serializer(mode="wrap")
    def _omit_placeholders(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Leave out the defaults that resolving may yet replace, so that a dump does not pin them."""
        values = serialize(self)
        if not self._provenance.is_resolved:
            undecided = _FROM_PRETRAINED if isinstance(self.model, UnresolvedModel) else ["model.vocab_size"]
            for section, field in (name.split(".") for name in undecided):
                if field not in getattr(getattr(self, section), "model_fields_set", [field]):
                    values.get(section, {}).pop(field, None)
        return values

    def _fit_rows_and_context(self) -> None:
        """Derive `data.seq_len` and `model.context_length` from each other. The data has the last word."""
        model, seq_len = self.model, self.data.seq_len
        if model.type == "custom":
            return
        context = model.context_length if "context_length" in model.model_fields_set else None
        if "seq_len" not in self.data.model_fields_set:
            seq_len = min(PRETRAINED_SEQ_LEN if model.pretrained else SEQ_LEN, context or PRETRAINED_SEQ_LEN)
            vars(self)["data"] = with_derived(self.data, seq_len=seq_len)
        if context is None and model.context_length is not None:
            vars(self)["model"] = with_derived(model, context_length=seq_len)
        if context is not None and context < seq_len:
            fix = "Lower that." if model.pretrained else f"Set it to {seq_len} or more."
            raise refuse("model.context_length", f"is {context}, below `data.seq_len`. {fix}")

    @property
    def _holds_out(self) -> bool:
        return self.data.validation is not None or self.data.validation_fraction is not None

    @property
    def _may_hold_out(self) -> bool:
        """True also if `train` has yet to be given the data."""
        return self._holds_out or self.data.train is None

    @property
    def deciding_metric(self) -> str:
        """The name of what decides the best model."""
        metric, tasks = self.evaluation.metric_for_best_model, self.evaluation.tasks
        if metric != LOSS:
            return metric
        return tasks[0].log_name if tasks and not self._holds_out else self._loss_names()[0]

    def _loss_names(self) -> list[str]:
        named = [source.name for source in self.data.evaluated_sources() if source.name]
        return [f"eval_{name}" for name in self.objective.metric_names(named)]

    def _check_best_metric(self) -> None:
        """Refuse a `metric_for_best_model` that a language model's evaluation will not give."""
        metrics = [*self._loss_names(), *(task.log_name for task in self.evaluation.tasks)]
        is_known = "custom" not in (self.model.type, self.objective.type)
        if is_known and (metric := self.deciding_metric) not in metrics:
            problem = f"is {metric!r}, but it should be one of {', '.join(metrics)}."
            raise refuse("evaluation.metric_for_best_model", problem)

    def _check_data(self) -> None:
        changed = self.data.non_default_fields()
        if self.model.type == "custom" and self.model.custom.brings_data:
            if unused := changed.keys() - {"validation_fraction", "skip_steps", "args", "dataflow"}:
                problem = "is for text files, but a function in `model.custom` gives the data."
                raise refuse(f"data.{min(unused)}", f"{problem} Pass what it needs in `data.args`.")
            return
        if self.data.args:
            raise refuse("data.args", "has no effect without a data function in `model.custom`. Remove it.")
        if self.data.train is None:
            return  # `train` may be given the data, and then checks the config again.
        if not self._holds_out:
            self._check_best_metric()
            is_scored = self.deciding_metric in (task.log_name for task in self.evaluation.tasks)
            if not is_scored and (names := self.evaluation.decisions()):
                problem = "needs validation data. Set `data.validation` or `data.validation_fraction`."
                raise refuse(f"evaluation.{names[0]}", problem)

    def _check_tasks_and_samples(self) -> None:
        for name in ("tasks", "samples"):
            if getattr(self.evaluation, name) and self.model.type == "custom":
                problem = "needs a language model that can be prompted, which `model.type: custom` is not."
                raise refuse(f"evaluation.{name}", f"{problem} Remove it.")
        self.evaluation.check_names(self._loss_names())
        is_scored = self.evaluation.tasks or (self.objective.type == "grpo" and self._may_hold_out)
        if self.evaluation.score_at_start and not is_scored:
            needs = "validation data or " if self.objective.type == "grpo" else ""
            problem = f"has no effect without {needs}`evaluation.tasks`. Set that, or remove this field."
            raise refuse("evaluation.score_at_start", problem)

    def _check_chunk_length(self) -> None:
        if not isinstance(length := self.training.chunk_length, int):
            return
        if not (isinstance(self.model, ModelConfig) and is_recurrent(self.model.architecture())):
            problem = f"is {length}, but only RWKV-7 can cut a row, and `model.type` is {self.model.type}."
            raise refuse("training.chunk_length", f"{problem} Remove it.")

    def _check_muon(self) -> None:
        is_state_alone = getattr(self.model, "state_tuning", False) and not self.model.lora
        if self.optimizer.name == "muon" and is_state_alone:
            problem = "is muon, but `model.state_tuning` alone trains no layer's matrix."
            raise refuse("optimizer.name", f"{problem} Set it to adamw.")

    def _check_objective(self) -> None:
        kind, reads = self.objective.type, self.objective.reads
        if kind == "next_token":
            return
        if self.model.type == "custom":
            raise refuse(
                "objective.type", f"is {kind}, but `model.type: custom` has its own loss. Remove one."
            )
        if self.training.peak_tflops:
            problem = f"has no effect with `objective.type: {kind}`, whose operations are not counted."
            raise refuse("training.peak_tflops", f"{problem} Remove it.")
        has_experts = isinstance(self.model, ModelConfig) and self.model.architecture().has_experts
        if reads != "tokens" and has_experts and dict(self.model).get("balance_weight"):
            problem = f"is above 0, but a loss on {reads} does not balance the experts. Set it to 0."
            raise refuse("model.balance_weight", problem)
        for name, section in (("model", self.model), ("model.lora", self.model.lora)):
            if reads != "tokens" and getattr(section, "dropout", 0) > 0:
                problem = f"is above 0, but its noise would distort the ratios of a loss on {reads}."
                raise refuse(f"{name}.dropout", f"{problem} Set it to 0.")
        if reads == "prompts":
            check_data_for_prompts(self.data)

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if self.objective.reads == "tokens":
            self.data.check_for_examples("data.")
        if isinstance(self.model, UnresolvedModel):
            return self  # It is checked again once it is resolved.
        self._provenance = Provenance(is_resolved=info.context == RESOLVED or self._provenance.is_resolved)
        self._fit_rows_and_context()
        if self.model.type != "custom":
            if self.data.dataflow:
                raise refuse("data.dataflow", "has no effect without `model.type: custom`. Remove it.")
        elif self.training.activation_checkpointing:
            problem = "cannot know the blocks of a model of your own. Remove it, and checkpoint them there."
            raise refuse("training.activation_checkpointing", problem)
        self._check_chunk_length()
        self._check_muon()
        self._check_objective()
        self._check_tasks_and_samples()
        self._check_data()
        is_built_in = isinstance(self.model, ModelConfig)
        if self.training.peak_tflops and not is_built_in:
            problem = f"has no effect with `model.type: {self.model.type}`, whose operations are not counted."
            raise refuse("training.peak_tflops", f"{problem} Remove it.")
        if self.parallel.strategy == "fsdp" and self.model.type == "custom":
            problem = "is fsdp, which cannot know the blocks of a model of your own."
            raise refuse("parallel.strategy", f"{problem} Set it to data.")
        if self.model.type != "custom" and self.model.fp16_problem and self.training.precision == "fp16":
            raise refuse("training.precision", f"is fp16, {self.model.fp16_problem}. Set it to bf16 or fp32.")
        if self.evaluation.patience is not None and self.evaluation.eval_steps is None:
            raise refuse(
                "evaluation.patience", "has no effect without `evaluation.eval_steps`. Set that too."
            )
        if "wandb" not in self.loggers and (changed := list(self.wandb.model_dump(exclude_defaults=True))):
            problem = "has no effect without `wandb` in `loggers`. Add that, or remove this."
            raise refuse(f"wandb.{changed[0]}", problem)
        return self
