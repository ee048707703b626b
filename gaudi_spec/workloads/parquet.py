"""Parquet files, through pyarrow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO, Any

from gaudi_spec.errors import refusing, require
from gaudi_spec.host.extras import require_extra
from gaudi_spec.workloads.prompt_set import MAX_PROMPTS
from gaudi_spec.workloads.text_file import check_size

_BATCH = 256


def parquet_records(data: IO[bytes], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    require_extra("tables", "A Parquet file", "pyarrow")
    import pyarrow
    from pyarrow.parquet import ParquetFile

    faults = pyarrow.ArrowException, OSError, OverflowError, ValueError
    with refusing(f"Cannot read the Parquet file {name}", "Export it again.", *faults):
        file = ParquetFile(data)
        check_size(sum(file.metadata.row_group(at).total_byte_size for at in range(file.num_row_groups)), name)
        require(file.metadata.num_rows <= MAX_PROMPTS, f"A run takes at most {MAX_PROMPTS:,} prompts. Split {name}.")
        rows = (row for batch in file.iter_batches(_BATCH, use_threads=False) for row in batch.to_pylist())
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
