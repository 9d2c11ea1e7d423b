"""What the `hf` extra reads for the core: Parquet files, `save_to_disk` folders and data sets of the Hub."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from unified_trainer.plugins.optional import Plugin

Row = dict[str, Any]
PickColumns = Callable[[Sequence[str]], list[str]]
"""A function that takes a table's column names and returns those to read."""


class DatasetsPlugin(Protocol):
    def parquet_rows(self, path: Path, wanted: PickColumns) -> Iterator[tuple[Row, float]]:
        """Yield each row with the fraction of the file that is done."""

    def open_dataset(
        self,
        path: Path,
        *,
        subset: str | None,
        split: str | None,
        revision: str | None,
        streaming: bool,
        role: str,
    ) -> Any:
        """Return a `datasets` data set. Without a `split`, it is the one that suits the `role`."""

    def dataset_files(self, data: Any) -> list[Path]:
        """Return the files that hold a data set which is not streamed."""

    def dataset_rows(self, data: Any, path: Path, wanted: PickColumns) -> Iterator[tuple[Row, float]]:
        """Yield each row with the fraction of the data set that is done."""

    def stream_rows(self, data: Any, path: Path, state: Any) -> tuple[Iterator[Row], Callable[[], Any]]:
        """Return the rows from `state` on, and a function that gives the state after the last one read."""


DATASETS = Plugin[DatasetsPlugin]("tables", extra="hf")
