"""`ConstantLengthDataset`. Importing this imports torch if it is installed, for its base class."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from unified_trainer_hf.loaders.feed import Feed
from unified_trainer_hf.loaders.windows import Arrays, Windows

try:
    from torch.utils import data as torch_data
except ModuleNotFoundError:
    torch_data = None  # type: ignore[assignment]

if TYPE_CHECKING:
    _Base = torch_data.IterableDataset[Arrays]
else:
    _Base = torch_data.IterableDataset if torch_data else object


class ConstantLengthDataset(Feed, _Base):
    """Windows of `seq_length` tokens of joined documents, as NumPy arrays: `input_ids`, `targets`, which run
    one token ahead, and on request `cu_seqlens`. It needs no torch, and also fits a `DataLoader`."""

    def __init__(
        self,
        tokenizer: Any,
        dataset: Any,
        infinite: bool = False,
        seq_length: int = 1024,
        num_of_sequences: int = 1024,
        chars_per_token: float = 3.6,
        content_field: str = "content",
        fim_rate: float = 0.5,
        fim_spm_rate: float = 0.5,
        seed: int = 0,
        label_shift: bool = True,
        max_sample_length: int = 200_000,
        tokens_field: str = "token_ids",
        source_datasets_to_discard: Iterable[str] | None = (),
        bos_rate: float = 1.0,
        return_cu_seqlens: bool = False,
        seqlen_cap: int | None = None,
    ) -> None:
        windows = Windows(
            tokenizer,
            dataset,
            seq_length,
            content_field,
            infinite=infinite,
            seed=seed,
            fim_rate=fim_rate,
            fim_spm_rate=fim_spm_rate,
            bos_rate=bos_rate,
            discard=source_datasets_to_discard,
            num_of_sequences=num_of_sequences,
            chars_per_token=chars_per_token,
            label_shift=label_shift,
            max_sample_length=max_sample_length,
            tokens_field=tokens_field,
            boundaries=return_cu_seqlens,
            seqlen_cap=seqlen_cap,
        )
        super().__init__(windows, None)

    def __iter__(self) -> Iterator[Arrays]:
        worker = torch_data.get_worker_info() if torch_data else None
        windows = super().__iter__()
        return itertools.islice(windows, worker.id, None, worker.num_workers) if worker else windows
