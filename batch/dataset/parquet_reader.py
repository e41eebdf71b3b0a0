"""Streams rows from a Parquet file. Import it only when needed: pyarrow is slow to load."""

import math
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from rubricd.batch.dataset.readers import MAX_RECORD_CHARACTERS, FileFormatError, Row

_MAX_BATCH_ROWS = 256


def read_parquet_rows(file: IO[bytes]) -> Iterator[Row]:
    try:
        # Without a buffer size, a whole column of each row group is held in memory.
        parquet_file = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for row_number, record in enumerate(_read_records(parquet_file), 1):
            yield Row(
                row_number, {name: _replace_nan_with_none(value) for name, value in record.items()}
            )
    except MemoryError:  # Arrow's is also an ArrowException, but the file is not corrupt
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise FileFormatError(f"it is corrupt or truncated: {error}") from error
    except (ValueError, OverflowError) as error:
        raise FileFormatError(f"it has a value that Python cannot represent: {error}") from error


def _read_records(parquet_file: Any) -> Iterator[dict[str, Any]]:
    """A page is decompressed whole, so the metadata is checked first, and then each batch."""
    row_count = 0
    for group_index in range(parquet_file.num_row_groups):
        group = parquet_file.metadata.row_group(group_index)
        mean_row_bytes = group.total_byte_size // max(group.num_rows, 1)
        _check_row_size(mean_row_bytes, f"a row from row {row_count + 1} on")
        batch_size = min(MAX_RECORD_CHARACTERS // max(mean_row_bytes, 1), _MAX_BATCH_ROWS)
        for batch in parquet_file.iter_batches(
            batch_size, row_groups=[group_index], use_threads=False
        ):
            is_large = batch.nbytes > MAX_RECORD_CHARACTERS
            for part in (batch.slice(i, 1) for i in range(len(batch))) if is_large else [batch]:
                _check_row_size(part.nbytes, f"row {row_count + 1}")
                row_count += len(part)
                yield from _convert_times_to_text(part).to_pylist()


def _check_row_size(byte_count: int, row_name: str) -> None:
    if byte_count > MAX_RECORD_CHARACTERS:
        raise FileFormatError(f"{row_name} has over {MAX_RECORD_CHARACTERS:,} bytes")


def _convert_times_to_text(batch: Any) -> Any:
    """Python's times have no nanoseconds. The text is in UTC, which needs no time zone data."""
    for index, column in enumerate(batch.columns):
        if pyarrow.types.is_timestamp(column.type):
            column = column.cast(pyarrow.timestamp(column.type.unit))
        if pyarrow.types.is_temporal(column.type):
            batch = batch.set_column(index, batch.schema.names[index], column.cast("string"))
    return batch


def _replace_nan_with_none(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value
