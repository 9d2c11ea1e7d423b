"""Chooses the chat template for a tokenizer whose models have a format, but bring no template."""

from contextlib import suppress
from dataclasses import replace

from unified_trainer.data.corpus import have_images, open_stores
from unified_trainer.data.portable import is_portable
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.stream import Stream
from unified_trainer.utils.errors import InputError


def default_template(reader: SourceReader, role: str) -> str | None:
    """Return the tokenizer's `chat_format` if the sources of a role have replies. Plain text needs none.

    The sources are read without a template, so that plain text is tokenized only once.
    """
    sources = [source for source in reader.config.sources(role) if not is_portable(source.path)]
    if not reader.tokenizer.chat_format or have_images(sources):
        return None
    reader = replace(reader, warns_of_files=False)
    with suppress(InputError):  # A conversation fails here. Any other fault comes up again later.
        records = [source for source in sources if reader.has_records(source)]
        opened = open_stores(reader, records, role, f"data.{role}")
        if all((store or Stream(reader, source).first_store).trained is None for source, store in opened):
            return None
    return reader.tokenizer.chat_format
