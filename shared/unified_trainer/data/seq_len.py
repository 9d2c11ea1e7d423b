"""Chooses the length of a row from the data, for a config that leaves it open."""

import math
from dataclasses import replace

import numpy as np

from unified_trainer.config.data import LONGEST_SEQ_LEN, SEQ_LEN
from unified_trainer.data import checks
from unified_trainer.data.corpus import check_sources, have_images, open_stores
from unified_trainer.data.portable import is_portable
from unified_trainer.data.reading import SourceReader
from unified_trainer.data.stream import Stream
from unified_trainer.utils.errors import prefix_errors

_SEQ_LEN_STEP = 64
"""A chosen length is a multiple of this, which suits accelerators."""


def choose_seq_len(reader: SourceReader, context: int | None, longest: int = LONGEST_SEQ_LEN) -> int:
    """Return the shortest row for a config's examples, up to `context` and `longest`.

    A few that are longer still do not count, as they will be dropped.
    Plain text needs `data.seq_len` as it is, and so does a stream, of which only the first buffer is known.
    """
    config = reader.config
    longest = min(context or longest, longest)
    lenient = config.model_copy(update={"seq_len": longest, "overlong": "truncate"})
    reader = replace(reader, config=lenient, warns_of_files=False)
    needs = [min(SEQ_LEN, config.seq_len)]
    for role in ("train", "validation"):
        sources = config.sources(role)
        check_sources(reader, sources)
        if have_images(sources):  # A batch of those is only as long as its longest example.
            return longest
        with prefix_errors(f"`data.{role}`"):
            records = [source for source in sources if is_portable(source.path) or reader.has_records(source)]
            if len(records) < len(sources):
                needs.append(config.seq_len)
            for source, full_store in open_stores(reader, records, role, f"data.{role}"):
                store = full_store or Stream(reader, source).first_store
                if store.trained is None or full_store is None:
                    needs.append(config.seq_len)
                if store.trained is None:
                    continue
                lengths = np.diff(store.ends, prepend=0) - 1
                if reader.reads_pairs:
                    lengths = lengths.reshape(-1, 2).max(1)
                if (lengths > longest).mean() > (0 if config.overlong == "truncate" else checks.MAX_DROPPED):
                    return longest
                fitting = lengths.max(initial=0, where=lengths <= longest)
                needs.append(math.ceil(fitting / _SEQ_LEN_STEP) * _SEQ_LEN_STEP)
    return min(max(needs), longest)
