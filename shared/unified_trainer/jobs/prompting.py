"""From a saved model to the way in which it is asked."""

from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.generation.prompts import Prompter
from unified_trainer.jobs.model_loading import tokenizer_of
from unified_trainer.model_io.loading import CheckpointModel
from unified_trainer.model_io.prompting import chat_settings_of, prompt_template_of, system_prompt_of
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel
from unified_trainer.utils.errors import InputError


def prompter_of(saved: SavedModel, chat: bool | None = None, system: str | None = None) -> Prompter:
    """Return a prompter that asks as training did, unless `chat` or `system` says otherwise."""
    tokenizer = tokenizer_of(saved)
    turns = ChatFormatter(tokenizer, chat_settings_of(saved))
    return Prompter(
        tokenizer,
        vocab_size=min(tokenizer.size, saved.config.vocab_size or tokenizer.size),
        context=saved.config.context_length,
        turns=turns if _uses_chat(saved, turns, chat, system) else None,
        system=system_prompt_of(saved) if system is None else system or None,
        template=None if chat is False else prompt_template_of(saved),
        trained_field=saved.run.data.prompt_field if saved.run else None,
        generation_config=saved.texts().get(GENERATION_CONFIG),
    )


def _uses_chat(saved: SavedModel, turns: ChatFormatter, chat: bool | None, system: str | None) -> bool:
    """Return whether to apply the chat template. Unasked, a model trained on plain text does not."""
    if chat is False and system is not None:
        raise InputError("`--system` is a part of the chat template. Leave out `--no-chat`.")
    if (chat or system is not None) and not turns.template:
        raise InputError(f"{saved.path} has no chat template. Leave out `--chat` and `--system`.")
    if chat is None and system is None and isinstance(saved, CheckpointModel) and saved.run:
        chat = saved.checkpoint.manifest.has_replies or saved.run.model.pretrained is not None
    return bool(turns.template) and chat is not False
