"""The rows of Parquet and Arrow files. Only the parts that hold the wanted rows are read."""

from collections.abc import Iterator
from math import ceil
from typing import TYPE_CHECKING

from analyzer import QuantplanError
from analyzer.errors import brief

from .samples import spread
from .streams import DataFile, suffix_of

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

_LEAST_GROUPS = 8
_BATCH_ROWS = 256


def arrow_rows(file: DataFile) -> list[dict[str, object]]:
    import pyarrow

    try:
        return _parquet_rows(file) if suffix_of(file.path) == ".parquet" else _mapped_rows(file)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise QuantplanError(
            f"Cannot read {file.path} ({brief(error)}). Download it again, from git with git lfs."
        ) from error


def _mapped_rows(file: DataFile) -> list[dict[str, object]]:
    """`datasets` saves a stream, and Feather is a file with an index."""
    import pyarrow.ipc

    with pyarrow.memory_map(str(file.path)) as mapped:
        open_it = (
            pyarrow.ipc.open_file if mapped.read_at(min(6, mapped.size()), 0) == b"ARROW1" else pyarrow.ipc.open_stream
        )
        table = open_it(mapped).read_all()
        return [_row(table, index) for index in spread(range(table.num_rows), file.wanted)]


def _parquet_rows(file: DataFile) -> list[dict[str, object]]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(file.path, buffer_size=2**20, pre_buffer=False) as parquet:
        sizes = [parquet.metadata.row_group(index).total_byte_size for index in range(parquet.num_row_groups)]
        affordable = file.budget * len(sizes) // (sum(sizes) or 1)
        groups = spread(range(len(sizes)), min(file.wanted, max(_LEAST_GROUPS, affordable)))
        rows: list[dict[str, object]] = []
        for group in groups:
            share = min(1.0, file.budget / len(groups) / (sizes[group] or 1)) if affordable < _LEAST_GROUPS else 1.0
            file.is_cut |= share < 1 and len(groups) < _LEAST_GROUPS
            wanted = ceil(file.wanted / len(groups))
            height = parquet.metadata.row_group(group).num_rows
            rows += _rows_at(parquet, group, spread(range(min(height, max(wanted, int(share * height)))), wanted))
        return rows


def _rows_at(parquet: "pyarrow.parquet.ParquetFile", group: int, indices: list[int]) -> Iterator[dict[str, object]]:
    start, waiting = 0, indices[::-1]
    for batch in parquet.iter_batches(_BATCH_ROWS, [group], use_threads=False):
        while waiting and waiting[-1] < start + batch.num_rows:
            yield _row(batch, waiting.pop() - start)
        if not waiting:
            return
        start += batch.num_rows


def _row(table: "pyarrow.Table | pyarrow.RecordBatch", index: int) -> dict[str, object]:
    from pyarrow.types import is_temporal

    cells = zip(table.column_names, table.columns, strict=True)
    return {name: None if is_temporal(column.type) else column[index].as_py() for name, column in cells}
