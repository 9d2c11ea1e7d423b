"""Builds the objective that a config names, and the feed and the validation of pairs and of prompts."""

from collections.abc import Sequence

from unified_trainer.config.objective import GrpoConfig
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.corpus import SourceRows, concat_rows
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.distributed.assignment import DeviceAssignment
from unified_trainer.engine.objective import Objective
from unified_trainer.jobs.prompting import Prompting
from unified_trainer.models import AnyModelConfig, ModelConfig
from unified_trainer.objectives.custom import CustomPairObjective, CustomTokenObjective
from unified_trainer.objectives.distill import Distillation
from unified_trainer.objectives.groups import GroupFeed
from unified_trainer.objectives.grpo import Grpo
from unified_trainer.objectives.pairs import PairFeed, Pairs, PairValidation
from unified_trainer.objectives.preferences import Dpo, PairObjective
from unified_trainer.objectives.prompts import PromptCache, Prompts, PromptSources, questions_in
from unified_trainer.objectives.replies import ReplyBatcher
from unified_trainer.objectives.rewards import Rewards
from unified_trainer.objectives.rollouts import RewardValidation, Rollouts


def build_objective(config: RunConfig) -> Objective | None:
    """Return the objective, or None for the next-token loss. This imports a user's own."""
    settings = config.objective
    match settings.type:
        case "dpo":
            return Dpo(settings)
        case "distill":
            return Distillation(settings)
        case "grpo":
            return Grpo(settings)
        case "custom":
            return (CustomPairObjective if settings.takes == "pairs" else CustomTokenObjective)(settings)
    return None


def shares_prompts(model: AnyModelConfig) -> bool:
    """Return whether a model reads one copy of a prompt for all its replies, as each built-in one does."""
    return isinstance(model, ModelConfig)


def pair_data(
    config: RunConfig,
    objective: PairObjective,
    train: Sequence[SourceRows],
    held_out: Sequence[SourceRows],
    assignment: DeviceAssignment,
) -> tuple[PairFeed, PairValidation]:
    batcher = ReplyBatcher(config.training.rows_at_a_time, shares_prompts(config.model), assignment)

    def pairs_of(sources: Sequence[SourceRows]) -> Pairs:
        return Pairs(concat_rows(sources), has_reference=objective.has_reference)

    feed = PairFeed(pairs_of(train), config.seed, config.training.batch_size, batcher)
    return feed, PairValidation([(one.source.name, pairs_of([one])) for one in held_out], batcher)


def prompt_sources(config: RunConfig, tokenizer: Tokenizer, cache: PromptCache | None) -> PromptSources:
    assert isinstance(config.objective, GrpoConfig) and config.model.type != "custom"
    prompter = Prompting(config.data).prompter(config.model, tokenizer)
    return PromptSources(config.data, config.objective, prompter, {} if cache is None else cache)


def group_data(
    config: RunConfig,
    sources: PromptSources,
    train: Sequence[Prompts],
    held_out: Sequence[Prompts],
    assignment: DeviceAssignment,
) -> tuple[GroupFeed, RewardValidation]:
    """Return GRPO's feed and validation. This imports a user's rewards."""
    settings, training = sources.settings, config.training
    rollouts = Rollouts(
        settings, Rewards(settings.rewards, questions_in([*train, *held_out])), sources.prompter
    )
    rows, replies = settings.micro_batch_shape(training.micro_batch_size)
    batcher = ReplyBatcher(rows, shares_prompts(config.model), assignment)
    feed = GroupFeed(questions_in(train), rollouts, config.seed, training.batch_size, batcher, replies)
    return feed, RewardValidation(held_out, rollouts, config.seed)
