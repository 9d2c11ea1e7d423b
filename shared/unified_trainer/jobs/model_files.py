"""The small files that a checkpoint keeps beside its tensors."""

from safetensors.numpy import save

from unified_trainer.config.schema import RunConfig
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.chats.stops import stop_ids, with_stop_ids
from unified_trainer.data.tokenizing.tokenizer import Tokenizer
from unified_trainer.jobs.run_data import RunData
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel
from unified_trainer.models.source_files import (
    SOURCE_FILES,
    UNUSED_TENSORS,
    FileContents,
    is_tokenizer_file,
    model_part,
    template_files,
)


def inherited_files(saved: SavedModel, config: RunConfig) -> FileContents:
    """Return the files that a run takes over from the model or checkpoint that it starts from."""
    sources = saved.source_files()
    if saved.tokenizer != config.data.tokenizer:
        sources = model_part(sources)
    files = {**saved.texts(), **_in_their_folder(sources)}
    if not config.model.lora and (unused := saved.unused_tensors()):  # An adapter's stay with its base.
        files[UNUSED_TENSORS] = save(unused)
    return files


def checkpoint_files(data: RunData, config: RunConfig, inherited: FileContents) -> FileContents:
    """Return the inherited files with those of the tokenizer, the chat templates and the stop tokens."""
    if (tokenizer := data.tokenizer) is None:
        return inherited
    turns = ChatFormatter(tokenizer, config.data)
    files = {**inherited, **tokenizer.files(getattr(config.model, "context_length", None))}
    files |= template_files(turns.templates_as_trained(data.findings))
    if config.model.type != "custom":
        files |= _tokenizer_sources(tokenizer, inherited)
    ends: list[object] = [tokenizer.end_of_document]
    if turns.template and data.has_replies:
        ends += [turns.end, *sorted(data.findings.stop_ids)]
    generation_config = str(inherited.get(GENERATION_CONFIG, "{}"))
    if stop_ids(generation_config, *ends):
        files[GENERATION_CONFIG] = with_stop_ids(generation_config, *ends)
    return files


def _tokenizer_sources(tokenizer: Tokenizer, inherited: FileContents) -> FileContents:
    """Return the tokenizer's source files, unless those came with the model."""
    sources = (name.removeprefix(f"{SOURCE_FILES}/") for name in inherited if name.startswith(SOURCE_FILES))
    return {} if any(map(is_tokenizer_file, sources)) else _in_their_folder(tokenizer.source_files())


def _in_their_folder(sources: FileContents) -> FileContents:
    return {f"{SOURCE_FILES}/{name}": content for name, content in sources.items()}
