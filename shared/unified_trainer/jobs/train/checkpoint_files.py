"""Collects the files that a checkpoint holds beside its tensors, such as the tokenizer and its templates."""

from safetensors.numpy import save

from unified_trainer.config.schema import RunConfig
from unified_trainer.data.chats.formatter import ChatFormatter
from unified_trainer.data.chats.replies import stop_ids, with_stop_ids
from unified_trainer.jobs.data.opening import RunData
from unified_trainer.model_io.saved_model import GENERATION_CONFIG, SavedModel
from unified_trainer.models.source_files import (
    SOURCE_FILES,
    UNUSED_TENSORS,
    FileContents,
    is_tokenizer_file,
    model_part,
    template_files,
)


def checkpoint_files(config: RunConfig, data: RunData, saved: SavedModel | None) -> FileContents:
    """Return the files of the `saved` model that the run starts from, with its tokenizer and templates."""
    inherited = _inherited_files(saved, config) if saved and config.model.type != "custom" else {}
    if (tokenizer := data.tokenizer) is None:
        return inherited
    files = {**inherited, **tokenizer.files(getattr(config.model, "context_length", None))}
    files |= prompting_texts(config, data, saved)
    brought = (name.removeprefix(f"{SOURCE_FILES}/") for name in inherited if name.startswith(SOURCE_FILES))
    if config.model.type != "custom" and not any(map(is_tokenizer_file, brought)):
        files |= _in_their_folder(tokenizer.source_files())
    return files


def prompting_texts(config: RunConfig, data: RunData, saved: SavedModel | None) -> dict[str, str]:
    """Return the chat templates and the stop tokens that the run's checkpoints get, as their files."""
    assert data.tokenizer is not None
    formatter = ChatFormatter(data.tokenizer, config.data)
    files = template_files(formatter.templates_as_trained(data.findings))
    ends: list[object] = [data.tokenizer.end_of_document]
    if formatter.template and data.has_replies:
        ends += [formatter.end, *sorted(data.findings.stop_ids)]
    inherited = saved.texts() if saved and config.model.type != "custom" else {}
    generation_config = inherited.get(GENERATION_CONFIG, "{}")
    if stop_ids(generation_config, *ends):
        files[GENERATION_CONFIG] = with_stop_ids(generation_config, *ends)
    return files


def _inherited_files(saved: SavedModel, config: RunConfig) -> FileContents:
    """Return the files that a run takes over from the model or checkpoint that it starts from."""
    sources = saved.source_files()
    if saved.tokenizer != config.data.tokenizer:
        sources = model_part(sources)
    files = {**saved.texts(), **_in_their_folder(sources)}
    if not config.model.has_adapter and (
        unused := saved.unused_tensors()
    ):  # An adapter's stay with its base.
        files[UNUSED_TENSORS] = save(unused)
    return files


def _in_their_folder(sources: FileContents) -> FileContents:
    return {f"{SOURCE_FILES}/{name}": content for name, content in sources.items()}
