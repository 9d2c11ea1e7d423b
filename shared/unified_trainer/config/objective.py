"""The `objective` section: which loss a language model trains on."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Union

from pydantic import Discriminator, Field, JsonValue, Tag, field_validator, model_validator

from unified_trainer.config.data import DataConfig
from unified_trainer.config.tasks import ANSWER_METRICS, Name, Stops, function_name
from unified_trainer.schema.checking import parse_item
from unified_trainer.schema.section import FREE, Section, refuse
from unified_trainer.schema.types import (
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Reference,
    UserPath,
    is_reference,
    split_names,
)

_NOT_FOR_PROMPTS = {"packing", "isolate_documents", "fim_rate", "bos_rate", "drop"}
_NOT_FOR_PROMPTS |= {"chosen_field", "rejected_field"}


class ObjectiveConfig(Section):
    """What all objectives tell of themselves."""

    @property
    def reads(self) -> Literal["tokens", "pairs", "prompts"]:
        """What a record of the data is to it."""
        return "tokens"

    @property
    def code(self) -> list[str]:
        """The user's functions that training imports."""
        return []

    def metric_names(self, sources: Sequence[str]) -> list[str]:
        """Return what its evaluation logs, without `eval_`, given the names of the sources.

        The first decides the best model by default.
        """
        named = [f"{source}_loss" for source in sources]
        return ["loss", "perplexity", "bits_per_byte", *named] if self.reads == "tokens" else ["loss", *named]


class NextTokenConfig(ObjectiveConfig):
    type: Literal["next_token"] = "next_token"
    """The cross-entropy of each target. [The others](objectives.md) need a language model."""


class DpoConfig(ObjectiveConfig):
    type: Literal["dpo"] = "dpo"
    """[Direct preference optimization](objectives.md#dpo). `training.batch_size` counts pairs."""
    beta: Positive = 0.1
    """A higher value keeps the model closer to the reference."""
    loss: Literal["sigmoid", "ipo", "sigmoid_norm"] = "sigmoid"
    """The last two divide each reply's log-ratio by its length."""
    reference: Annotated[UserPath | None, FREE] = None
    """The model that the log-ratios are taken against. Null is the model at step 0. A continued run may find
    the same model elsewhere."""

    @property
    def reads(self) -> Literal["pairs"]:
        return "pairs"

    def metric_names(self, sources: Sequence[str]) -> list[str]:
        return [*super().metric_names(sources), "accuracy", "margin", "reward_chosen", "reward_rejected"]


class DistillConfig(ObjectiveConfig):
    type: Literal["distill"] = "distill"
    """[Distillation](objectives.md#distillation): KL(teacher‖student) at each of the data's targets."""
    teacher: Annotated[UserPath, FREE]
    """Any model that `eval` opens, with the student's vocabulary. A continued run may find it elsewhere."""
    temperature: Positive = 1.0
    """Divides both models' logits. As in TRL, the divergence is not multiplied by its square."""
    next_token_weight: NonNegative = 0.0
    """The weight with which the ordinary cross-entropy is added."""

    def metric_names(self, sources: Sequence[str]) -> list[str]:
        return [*super().metric_names(sources), "kl", "cross_entropy"]


class RewardConfig(Section):
    """One [reward](objectives.md#rewards). A text alone stands for its `function`."""

    function: str | None = None
    """`exact_match`, `last_number`, or your own as `module:function`."""
    pattern: Annotated[str, Field(min_length=1)] | None = None
    """Instead of `function`, a regular expression. A completion in which it is found gets 1."""
    weight: Number = 1.0
    """Its factor in the sum of the rewards."""
    name: Name | None = None
    """It is logged as `reward_<name>`. Null is the function's name, or `pattern`."""

    @property
    def title(self) -> str:
        return self.name or function_name(self.function or "pattern")

    @field_validator("function")
    @classmethod
    def _check_function(cls, function: str | None) -> str | None:
        if function is not None and function not in ANSWER_METRICS and not is_reference(function):
            raise ValueError("Input should be `exact_match`, `last_number` or `module:function`")
        return function

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.function is None) == (self.pattern is None):
            raise refuse("function", "or `pattern` says what the reward is. Set one of the two.")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise refuse("pattern", f"is no regular expression: {error}. Correct it.") from None
        return self


class GrpoConfig(ObjectiveConfig):
    type: Literal["grpo"] = "grpo"
    """[Group relative policy optimization](objectives.md#grpo). `training.batch_size` counts prompts, and
    `training.micro_batch_size` completions: by default, those of one prompt."""
    rewards: Annotated[tuple[RewardConfig, ...], Field(min_length=1)]
    """What scores each completion."""
    num_generations: Annotated[Count, Field(ge=2, le=2**16)] = 8
    """The completions that are sampled for each prompt."""
    max_tokens: Count = 256
    """The most tokens in a completion."""
    temperature: Positive = 1.0
    """Divides the logits, in sampling and in the loss."""
    stop: Stops = ()
    """Texts that end a completion, beside the model's own end."""
    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """What the tokens' losses are divided by: their number in the update, that in each completion, or
    `max_tokens`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    num_iterations: Count = 1
    """The updates that are made from each batch of completions."""
    epsilon: Fraction = 0.2
    """With several iterations, a token's probability ratio is clipped at 1 minus this."""
    epsilon_high: Positive | None = None
    """And at 1 plus this. Null is `epsilon`."""
    beta: NonNegative = 0.0
    """The weight of the KL divergence from the reference. With 0 there is no reference."""
    reference: Annotated[UserPath | None, FREE] = None
    """Null is the model at step 0."""
    decode_batch_size: Annotated[Count, FREE] = 32
    """The completions that a process samples at a time. Fewer take less memory."""

    @property
    def reads(self) -> Literal["prompts"]:
        return "prompts"

    @property
    def code(self) -> list[str]:
        return [one.function for one in self.rewards if one.function and one.function not in ANSWER_METRICS]

    def metric_names(self, sources: Sequence[str]) -> list[str]:
        return ["reward", *(f"reward_{one.title}" for one in self.rewards), *(f"{x}_reward" for x in sources)]

    def micro_batch_shape(self, completions: int | None) -> tuple[int, int]:
        """Return the rows on a device and the completions in a row, for a `training.micro_batch_size`."""
        group = self.num_generations
        return max(1, (completions or group) // group), min(completions or group, group)

    @field_validator("rewards", mode="before", json_schema_input_type=list[RewardConfig | str] | str)
    @classmethod
    def _parse_rewards(cls, given: Any) -> Any:
        items = [given] if isinstance(given, Mapping | RewardConfig) else split_names(given)
        if not isinstance(items, list | tuple):
            return items
        rewards = ({"function": item} if isinstance(item, str) else item for item in items)
        form = "`NAME`, `{function: NAME, weight: 1}` or `{pattern: REGEX}`"
        return tuple(parse_item(RewardConfig, one, at, "reward", form) for at, one in enumerate(rewards))

    @model_validator(mode="after")
    def _check(self) -> Self:
        needs = "`objective.num_iterations` above 1, since a first update has nothing to clip"
        self._refuse_unused("epsilon", "epsilon_high", unless=self.num_iterations > 1, needs=needs)
        self._refuse_unused("reference", unless=self.beta > 0, needs="`objective.beta`")
        titles = [reward.title for reward in self.rewards]
        for index, title in enumerate(titles):
            if title in ("std", "stderr", *titles[:index]):
                raise refuse(
                    f"rewards.{index}", f"would be logged as `reward_{title}` too. Give it a `name`."
                )
        if not any(reward.weight for reward in self.rewards):
            raise refuse("rewards", "all have the weight 0, so nothing would be learned. Raise one.")
        return self


def check_data_for_prompts(data: DataConfig) -> None:
    """Refuse the settings of `data` that mean nothing for GRPO's prompts."""
    problem = "has no effect on the prompts of `objective.type: grpo`. Remove it."
    for name in data.non_default_fields():
        if name in _NOT_FOR_PROMPTS:
            raise refuse(f"data.{name}", problem)
    if data.overlong == "truncate":
        raise refuse("data.overlong", "is truncate, which would change what is asked. Set it to drop.")
    for role in ("train", "validation"):
        for source in data.sources(role):
            if named := [name for name in ("weight", "streaming", "dtype") if getattr(source, name)]:
                raise refuse(f"data.{role}", f"has a source with `{named[0]}`, which {problem}")


class CustomObjectiveConfig(ObjectiveConfig):
    type: Literal["custom"] = "custom"
    """[A loss of your own](objectives.md#your-own), on tokens or on pairs."""
    loss: Reference
    """The function, as `module:function`."""
    takes: Literal["tokens", "pairs"] = "tokens"
    """Whether it is a loss on the targets of ordinary data, or on a chosen and a rejected reply."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Further arguments for it."""
    reference: Annotated[UserPath | None, FREE] = None
    """For a function that asks for a reference's scores. Null is the model at step 0."""

    @property
    def reads(self) -> Literal["tokens", "pairs"]:
        return self.takes

    @property
    def code(self) -> list[str]:
        return [self.loss]


AnyObjectiveConfig = NextTokenConfig | DpoConfig | DistillConfig | GrpoConfig | CustomObjectiveConfig
OBJECTIVES = {section.model_fields["type"].default: section for section in AnyObjectiveConfig.__args__}


def objective_type_of(objective: Any) -> str:
    """Return the `type` of an `objective` section, checked or not."""
    given = objective.get("type") if isinstance(objective, Mapping) else getattr(objective, "type", None)
    return str(given or "next_token")


if TYPE_CHECKING:
    ObjectiveSection = AnyObjectiveConfig
else:
    _TAGGED = [Annotated[section, Tag(name)] for name, section in OBJECTIVES.items()]
    ObjectiveSection = Annotated[Union[*_TAGGED], Discriminator(objective_type_of)]
