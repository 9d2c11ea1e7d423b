"""Builds the `Prompter` of a saved model, or of one that is in training."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from unified_trainer.config.data import WORLD, DataConfig
from unified_trainer.config.record_fields import RecordFields
from unified_trainer.config.schema import RunConfig
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.generation.prompts import Prompter
from unified_trainer.generation.records import PromptReader
from unified_trainer.jobs.model_loading import tokenizer_of
from unified_trainer.model_io.loading import CheckpointModel
from unified_trainer.model_io.prompting import (
    chat_settings_of,
    chat_settings_of_run,
    fields_of,
    fields_of_run,
    system_prompt_of,
)
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel
from unified_trainer.models import TextModelConfig
from unified_trainer.utils.errors import InputError

log = logging.getLogger(__name__)


class Prompting(NamedTuple):
    """How a model was prompted in training."""

    chat_settings: DataConfig
    system: str | None = None
    fields: RecordFields = RecordFields()
    generation_config: str | None = None
    knows_chats: bool = True
    """False for a model that has seen only plain text, which is not asked in a chat template."""

    @classmethod
    def of_run(
        cls, run: RunConfig, texts: Mapping[str, str], system: str | None, *, has_replies: bool
    ) -> "Prompting":
        """Return a run's prompting, from the text files of its checkpoints and from what its data had."""
        return cls(
            chat_settings_of_run(run.data, texts),
            system or None,
            fields_of_run(run.data),
            texts.get(GENERATION_CONFIG),
            knows_chats=has_replies or run.model.pretrained is not None,
        )

    @classmethod
    def of_saved(cls, saved: SavedModel) -> "Prompting":
        if isinstance(saved, CheckpointModel) and saved.run:
            manifest, texts = saved.checkpoint.manifest, saved.texts() | saved.checkpoint.tokenizer_files()
            return cls.of_run(saved.run, texts, manifest.system_prompt, has_replies=manifest.has_replies)
        stops = saved.texts().get(GENERATION_CONFIG)
        return cls(chat_settings_of(saved), system_prompt_of(saved), fields_of(saved), stops)

    def prompter(self, model: TextModelConfig, tokenizer: Tokenizer) -> Prompter:
        turns = ChatFormatter(tokenizer, self.chat_settings)
        return Prompter(
            tokenizer,
            vocab_size=min(tokenizer.size, model.vocab_size or tokenizer.size),
            context=model.context_length,
            turns=turns if self.knows_chats and turns.template else None,
            system=self.system,
            reader=PromptReader(self.fields),
            generation_config=self.generation_config,
        )


def prompter_of(saved: SavedModel, chat: bool | None = None, system: str | None = None) -> Prompter:
    """Return a prompter that asks as training did, unless `chat` or `system` says otherwise."""
    tokenizer, prompting = tokenizer_of(saved), Prompting.of_saved(saved)
    if chat is False:
        if system is not None:
            raise InputError("`--system` is a part of the chat template. Leave out `--no-chat`.")
        fields = prompting.fields._replace(prompt_template=None)
        prompting = prompting._replace(knows_chats=False, fields=fields)
    elif chat or system is not None:
        if not ChatFormatter(tokenizer, prompting.chat_settings).template:
            if saved.config.type != "rwkv7":
                raise InputError(f"{saved.path} has no chat template. Leave out `--chat` and `--system`.")
            settings = prompting.chat_settings.model_copy(update={"chat_template": WORLD})
            prompting = prompting._replace(chat_settings=settings)
        system = prompting.system if system is None else system or None
        prompting = prompting._replace(knows_chats=True, system=system)
    elif tokenizer.chat_format and not saved.run:
        log.info("%s goes on from plain text. `--chat` asks it in RWKV's World format.", saved.path)
    return prompting.prompter(saved.config, tokenizer)
