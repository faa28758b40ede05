"""Reads CSV and TSV files, finding their delimiter, header row and quoting.

The standard library's parser is used because it converts nothing ("NA" and "007" stay text) and reports line numbers.
"""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from modeling_tattention.data.files import TextFile, detect_text, format_suffix
from modeling_tattention.data.tables.table import SAMPLE_ROWS, Row, Table, fold_name
from modeling_tattention.errors import InputError, one_line

logger = logging.getLogger(__name__)

MAX_FIELD_CHARACTERS = 1 << 27  # stops an unclosed quotation mark from pulling a huge file into memory
_MAX_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


@dataclass(frozen=True)
class _Layout:
    file: TextFile
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows every delimiter
    header_line: int = 1
    numbered_columns: int = 0  # the width of a file without a header, whose data starts on `header_line`

    def records(self, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Every row that is not blank, from the header on, with the line on which it starts."""
        with self.file.open() as text:
            reader = csv.reader(
                islice(text, self.header_line - 1, None),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
                skipinitialspace=self.padded,
                strict=strict,
            )
            line = self.header_line
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield line, cells
                    line = self.header_line + reader.line_num
            except csv.Error as error:
                cause = 'a quotation mark is not closed, or one inside a quoted field is not doubled ("")'
                if "field limit" in str(error):
                    cause = f"a field has over {MAX_FIELD_CHARACTERS:,} characters; is a quotation mark not closed?"
                raise InputError(f"{self.file.path}, line {line}: {cause}") from error

    def header(self) -> list[str]:
        if self.numbered_columns:
            return [str(number + 1) for number in range(self.numbered_columns)]
        return [name.strip() for name in _without_trailing_blanks(next(self.records(strict=False))[1])]

    def body(self) -> Iterator[tuple[int, list[str]]]:
        records = self.records()
        header = [] if self.numbered_columns else next(records)[1]
        width = self.numbered_columns or len(_without_trailing_blanks(header))
        model = f"the header on line {self.header_line}" if header else "the table"
        for line, cells in records:
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise InputError(
                    f"{self.file.path}, line {line}: {len(cells)} field(s), but {model} "
                    f"has {width}; a text that holds {self.delimiter!r} or a line break must be in double quotes"
                )
            # Files that were joined end to end repeat their header.
            if width == 1 or [cells[0].removeprefix("\ufeff"), *cells[1:]] != header:
                yield line, cells


def read_csv(
    path: Path,
    expected_columns: Collection[str] = (),
    is_header: Callable[[list[str]], bool] | None = None,
    may_look_like_data: bool = False,
) -> Table:
    """`expected_columns` are names that the header may hold, which help to tell it from a title or from data.

    With `is_header`, the header is optional: if that rejects the first row, the columns are named "1", "2", ...
    `may_look_like_data` admits a header without an expected name even if it holds numbers or sentences.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARACTERS))
    file, expected = detect_text(path), {fold_name(name) for name in expected_columns}
    if is_header is None:
        layout = _find_layout(file, expected, may_look_like_data)
    else:
        layout = _find_optional_header(file, expected, is_header)
    if layout is None:
        return Table(str(path), [], lambda columns: iter(()))
    if layout.delimiter == "\t":
        layout = _settle_quoting(layout)
    header = layout.header()

    def rows(columns: Sequence[str]) -> Iterator[Row]:
        indices = [header.index(column) for column in columns]
        for line, cells in layout.body():
            yield Row(f"line {line}", [cells[index] for index in indices])

    return Table(str(path), header, rows)


def _possible_layouts(file: TextFile) -> list[_Layout]:
    """One for each delimiter, the likeliest first."""
    with file.open() as text:
        declared = re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\n', text.readline(100), re.IGNORECASE)  # Excel's convention
    usual = "," if format_suffix(file.path) == ".csv" else "\t"
    delimiters = declared[1] if declared else usual + _DELIMITERS.replace(usual, "")
    return [_Layout(file, delimiter, header_line=2 if declared else 1) for delimiter in delimiters]


def _find_layout(file: TextFile, expected: set[str], may_look_like_data: bool = False) -> _Layout | None:
    layouts = _possible_layouts(file)
    candidates = []
    for layout in layouts:
        delimiter, sample = layout.delimiter, _sample(layout)
        if layout is layouts[0] and not sample:
            return None
        if not sample:
            continue
        index = _header_index([cells for _, cells in sample], expected)
        line, header = sample[index]
        if len(header) == 1 and layout is not layouts[0]:
            continue  # a delimiter that the header lacks would only hide ragged rows
        is_named = any(_bare_name(cell) in expected for cell in header)
        agreement = sum(len(cells) == len(header) for _, cells in sample[index:]) / len(sample)
        padded = len(header) > 1 and delimiter != "\t" and all(cell.startswith(" ") for cell in header[1:])
        rank = (is_named, len(header) > 1, agreement)
        candidates.append((rank, replace(layout, header_line=line, padded=padded), index))
    if not candidates:
        return None

    (is_named, _, _), layout, num_titles = max(candidates, key=lambda candidate: candidate[0])
    header = layout.header()
    if not (is_named or may_look_like_data) and any(map(looks_like_data, header)):
        raise InputError(
            f"{file.path}, line {layout.header_line}: {one_line(layout.delimiter.join(header), 60)!r} looks like data; "
            "add a header row that names the columns, or pass --column if this is the header"
        )
    if num_titles:
        logger.warning("%s: the header is on line %d; the title above it is left out", file.path, layout.header_line)
    return layout


def _find_optional_header(file: TextFile, expected: set[str], is_header: Callable[[list[str]], bool]) -> _Layout | None:
    """For tables of two columns or more."""
    layouts = _possible_layouts(file)
    candidates = []
    for layout in layouts:
        # Until the quoting of a TSV is settled, a lone quotation mark must not join rows.
        rows = [cells for _, cells in _sample(replace(layout, quoted=layout.delimiter != "\t"))]
        widths = Counter(width for row in rows if (width := len(_without_trailing_blanks(row))) > 1)
        if widths:
            width, count = widths.most_common(1)[0]
            # Sentences are full of commas, so in a TSV these never outvote the tabs.
            is_tsv = layout is layouts[0] and layout.delimiter == "\t" and count > len(rows) / 10
            first = rows[_header_index(rows, expected)]
            is_named = any(_bare_name(cell) in expected for cell in first)
            candidates.append(((is_tsv, is_named, count / len(rows)), layout, width, first))

    if candidates:
        _, layout, width, first = max(candidates, key=lambda candidate: candidate[0])
        names = [cell.strip().strip('"') for cell in _without_trailing_blanks(first)]
        if is_header(names):
            return _find_layout(file, {_bare_name(name) for name in names if name})
        # Only a header can show that the commas in a TSV are more than punctuation.
        if layout is layouts[0] or layouts[0].delimiter != "\t":
            return replace(layout, numbered_columns=width)
    if sample := _sample(layouts[0]):
        raise InputError(f"{file.path}, line {sample[0][0]}: only one column is filled, and two are needed")
    return None


def _sample(layout: _Layout) -> list[tuple[int, list[str]]]:
    # Quoting may turn out to be off, and one lone quotation mark would then swallow the rest of the sample.
    with suppress(InputError):
        return list(islice(layout.records(), SAMPLE_ROWS))
    return list(islice(replace(layout, quoted=False).records(), SAMPLE_ROWS))


def _header_index(rows: list[list[str]], expected: set[str]) -> int:
    """The header is the first row that holds an expected name or is as wide as the table. Titles are narrower."""
    widths = [_named_width(row) for row in rows]
    usual_width = Counter(widths).most_common(1)[0][0]
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        # Above a single column, a title cannot be narrower than the header.
        is_below_titles = all(width < widths[index] for width in widths[:index]) or max(widths[index:]) == 1
        if is_below_titles and any(_bare_name(cell) in expected for cell in row):
            return index
    return next((index for index, width in enumerate(widths[:_MAX_TITLE_ROWS]) if width >= usual_width), 0)


def _named_width(row: list[str]) -> int:
    filled = sum(bool(cell.strip()) for cell in row)
    # pandas and R leave the name of the first column, the index, empty.
    return len(row) if filled == len(row) - 1 and not row[0].strip() else filled


def _bare_name(cell: str) -> str:
    return fold_name(cell).strip('"')


def looks_like_data(cell: str) -> bool:
    return (
        bool(_NUMBER.fullmatch(cell))
        or len(cell.split()) > 4
        or cell.endswith(("!", "。"))
        or (" " in cell and cell.endswith("."))
    )


def _without_trailing_blanks(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell.strip()) + 1]


def _settle_quoting(quoted: _Layout) -> _Layout:
    """Spreadsheets and pandas quote the fields of a TSV, while most corpora use quotation marks as plain text."""
    plain = replace(quoted, quoted=False)
    if not any('"' in block for block in plain.file.blocks()):
        return plain
    (plain_fits, plain_line), (quoted_fits, quoted_line) = _try_layout(plain), _try_layout(quoted)
    if not (plain_fits and quoted_fits):
        # If neither fits, the reading that gets further reports the real fault.
        return quoted if (quoted_fits, quoted_line) > (plain_fits, plain_line) else plain
    if plain.header() != quoted.header():
        return quoted
    if plain.numbered_columns and len(_sample(plain)) > 1 and _is_all_quoted(plain):
        return quoted

    is_escaped = False
    first_quoted_line = None
    for line, cells in plain.body():
        for cell in cells:
            if '"' not in cell:
                continue
            if not _QUOTED_CELL.fullmatch(cell):
                if len(cells) == 1 and any("\n" in texts[0] for _, texts in quoted.body()):
                    raise InputError(
                        f"{plain.file.path}, line {line}: cannot tell whether the quotation mark is text or opens a "
                        "field of several lines; save the file as CSV or JSON Lines"
                    )
                return plain
            is_escaped |= '""' in cell
            first_quoted_line = first_quoted_line or line
    if is_escaped:
        return quoted
    if first_quoted_line:
        logger.warning(
            "%s, line %d: the quotation marks around a field are kept as text; if they are not, save the file as CSV",
            plain.file.path,
            first_quoted_line,
        )
    return plain


def _is_all_quoted(plain: _Layout) -> bool:
    return all(_QUOTED_CELL.fullmatch(cell) for _, cells in plain.body() for cell in cells if cell)


def _try_layout(layout: _Layout) -> tuple[bool, int]:
    """Whether the whole file can be read this way, and the last line at which a good row starts."""
    last_line = 0
    try:
        for line, _ in layout.body():
            last_line = line
    except InputError:
        return False, last_line
    return True, last_line
