"""Chooses the length of a row from the examples that it has to hold."""

from dataclasses import replace

import numpy as np

from unified_trainer.config.data import LONGEST_SEQ_LEN, SEQ_LEN
from unified_trainer.data.corpus import have_images, naming, open_stores
from unified_trainer.data.packing.packed import MOST_DROPPED
from unified_trainer.data.portable import is_portable
from unified_trainer.data.reading import Reader
from unified_trainer.data.stream import Stream

_STEP = 64
"""A chosen length is a multiple of this, which suits accelerators."""


def row_length_for(reader: Reader, context: int | None, most: int = LONGEST_SEQ_LEN) -> int:
    """Return the shortest row for a config's examples, up to `context` and `most`.

    A few that are longer still do not count, as they will be dropped.
    Plain text needs `data.seq_len` as it is, and so does a stream, of which only the first buffer is known.
    """
    config, most = reader.config, min(context or most, most)
    reader = replace(reader, config=config.model_copy(update={"seq_len": most, "overlong": "truncate"}))
    needs = [min(SEQ_LEN, config.seq_len)]
    for role in ("train", "validation"):
        sources = config.sources(role)
        if have_images(sources):  # A batch of those is only as long as its longest example.
            return most
        with naming(f"data.{role}"):
            records = [one for one in sources if is_portable(one.path) or reader.has_records(one)]
            needs += [config.seq_len] * (len(records) < len(sources))
            for source, whole in open_stores(reader, records, role, f"data.{role}"):
                store = whole or Stream(reader, source).first_store
                places = np.diff(store.ends, prepend=0) - 1
                if store.trained is None or whole is None:
                    needs.append(config.seq_len)
                if store.trained is None:
                    continue
                if (places > most).mean() > (0 if config.overlong == "truncate" else MOST_DROPPED):
                    return most
                needs.append(-(-int(places.max(initial=0, where=places <= most)) // _STEP) * _STEP)
    return min(max(needs), most)
