"""Reads the sheets of an Excel or OpenDocument workbook as one CSV file."""

import io
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from tattention_runtime.data.files import TextFile, library_errors, open_bytes
from tattention_runtime.errors import InputError

from .arrow import SPLIT_FLAGS, SPLIT_NAME
from .number_cells import is_value
from .table import fold_name, list_names, matching_names

logger = logging.getLogger(__name__)

_NOTES = re.compile(r"read ?me|info(rmation)?|about|notes?|legend|metadata|description|instructions")


def excel_as_csv(path: Path, split: str | None = None) -> TextFile:
    """Returns the sheet named `split`, or else the main sheet and all others that have its columns."""
    import pandas as pd

    with open_bytes(path) as stream, library_errors(f"{path}: not a workbook, or a damaged or encrypted one"):
        book = pd.ExcelFile(io.BytesIO(stream.read()), engine="calamine")
        names = [sheet.name for sheet in book.book.sheets_metadata if "Hidden" not in str(sheet.visible)]
        if split not in (None, "all") and not (names := matching_names(split, book.sheet_names)):
            raise InputError(f"{path}: no sheet {split!r}; choose from {list_names(book.sheet_names)} ({SPLIT_FLAGS})")
        sheets = {name: cells for name in names if (cells := _cells(book, name)).size}
    if not sheets:
        return TextFile(path, content=b"")
    # A sheet called Notes may be the data, if it is five times as large as any other.
    sizes = {name: cells.size / (100 if _NOTES.fullmatch(fold_name(name)) else 1) for name, cells in sheets.items()}
    main = next(name for name in sheets if 20 * sizes[name] > max(sizes.values()))
    parts = {name: _continuation(cells, sheets[main]) for name, cells in sheets.items() if sizes[name] == cells.size}
    joined = {main: sheets[main]} | {name: part for name, part in parts.items() if part is not None and name != main}
    rivals = [name for name in sheets if name not in joined and sizes[name] > max(10, sizes[main] / 5)]
    has_splits = len({match[0] for name in joined if (match := SPLIT_NAME.search(name.lower()))}) > 1
    if rivals or (has_splits and split is None):
        cause = "are tables with other columns" if rivals else "are splits"
        raise InputError(f"{path}: the sheets {list_names([*joined, *rivals])} {cause}; choose one with {SPLIT_FLAGS}")
    if len(sheets) > 1:
        logger.warning("%s: of %d sheets, reading %s", path, len(sheets), list_names(joined))
    text = pd.DataFrame(np.concatenate(list(joined.values()))).to_csv(header=False, index=False)
    return TextFile(path, content=text.encode())


def _cells(book: Any, name: str) -> np.ndarray:
    """Returns a sheet's cells as text. One that is merged downwards, such as an id or a label, fills its rows."""
    import pandas as pd

    cells = pd.read_excel(book, name, header=None, dtype=str, na_filter=False).to_numpy(object, copy=True)
    widths = (cells != "").sum(1)
    for (top, left), (bottom, right) in book.book.get_sheet_by_name(name).merged_cell_ranges or ():
        if left == right < cells.shape[1] and top < len(cells) and (widths[:top] > 1).any():
            cells[top + widths[top : bottom + 1].nonzero()[0], left] = cells[top, left]
    return cells[:, (cells != "").any(0)]


def _continuation(cells: np.ndarray, main: np.ndarray) -> np.ndarray | None:
    """Returns a sheet's rows with the columns in the order of the `main` sheet, or None if it has other columns."""
    top, main_top = ((one[:20] != "").sum(1).argmax() for one in (cells, main))
    own, header = list(map(fold_name, cells[top])), list(map(fold_name, main[main_top]))
    if sorted(own) == sorted(header):
        return cells[top + 1 :, slice(None) if own == header else list(map(own.index, header))]
    has_no_header = all(2 * sum(map(is_value, row)) > len(row) for row in (own, header)) and own[1:3] != header[1:3]
    return cells[top:] if has_no_header and len(own) == len(header) else None
