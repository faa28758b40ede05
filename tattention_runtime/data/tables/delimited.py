"""Reads CSV and TSV files, finding their delimiter, header row and quoting.

The standard library's parser is used because it converts nothing ("NA" and "007" stay text) and reports line numbers.
"""

import csv
import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile
from operator import itemgetter

from tattention_runtime.data.files import TextFile, format_suffix
from tattention_runtime.errors import InputError

from .number_cells import is_value
from .table import SAMPLE_ROWS, Record, Row, Table, fold_name, numbered, shown

logger = logging.getLogger(__name__)

# The parser has one limit for all its users. The default refuses a long document; this one stops an unclosed quote.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 27))

CSV_SUFFIXES = (".csv", ".tsv", ".tab")
EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MAX_TITLE_ROWS = 20
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_LIKE_DATA = re.compile(r"[-+]?\d+([.,]\d+)?|.*[!。]|[^ ]* .*\.", re.DOTALL)  # a number, or the end of a sentence

HeaderTest = Callable[[list[str], list[list[str]]], bool]


def split_line(line: str, delimiter: str | None) -> list[str]:
    """The cells of one line, in which a lone quotation mark is text. No delimiter stands for any white space."""
    if delimiter is None:
        return line.split()
    mark = None if line.count('"') % 2 else '"'
    try:
        return next(csv.reader([line.strip(" \r\n")], delimiter=delimiter, quotechar=mark, skipinitialspace=True))
    except csv.Error:
        return [line]


def split_lines(file: TextFile, delimiter: str | None) -> Iterator[Row]:
    rows = (Row(place, split_line(line, delimiter)) for place, line in islice(file.lines(), _comments(file), None))
    return (row for row in rows if any(map(str.strip, row.values)))


def _comments(file: TextFile) -> int:
    """How many lines open the file with "# ", if too many to pass for titles. With a tab in each, they are rows."""
    lines = [line for _, line in takewhile(lambda line: line[1].startswith(("# ", "#\n")), file.lines())]
    return len(lines) if len(lines) >= _MAX_TITLE_ROWS and not all("\t" in line for line in lines) else 0


def trimmed(cells: list[str]) -> list[str]:
    """Without the blank cells at the end."""
    return cells[: next((end for end in range(len(cells), 0, -1) if cells[end - 1].strip()), 0)]


def looks_like_data(cell: str) -> bool:
    return bool(_LIKE_DATA.fullmatch(cell)) or len(cell.split()) > 4


@dataclass(frozen=True)
class Dialect:
    file: TextFile
    delimiter: str
    quoted: bool
    first_line: int
    padded: bool = False  # a space follows every delimiter
    has_row_names: bool = False  # under no name in the header, as R writes them
    numbered_columns: int = 0  # the width of a file without a header

    def rows(self, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Every row that is not blank, with the line on which it starts."""
        lines = map(itemgetter(1), islice(self.file.lines(), self.first_line - 1, None))
        mark = '"' if self.quoted else None
        padded = self.padded or self.delimiter == " "
        reader = csv.reader(lines, delimiter=self.delimiter, quotechar=mark, skipinitialspace=padded, strict=strict)
        line = self.first_line
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield line, cells
                line = self.first_line + reader.line_num
        except csv.Error as error:
            cause = f'a quotation mark is not closed, or one inside a quoted field is not doubled (""): {error}'
            raise InputError(f"{self.file.path}, line {line}: {cause}") from error

    @cached_property
    def sample(self) -> list[tuple[int, list[str]]]:
        try:
            return list(islice(self.rows(), SAMPLE_ROWS))
        except InputError:  # the reading proper names the fault
            return list(islice(replace(self, quoted=False).rows(), SAMPLE_ROWS))

    def columns(self) -> list[str]:
        if self.numbered_columns:
            return numbered(self.numbered_columns)
        return [""] * self.has_row_names + [name.strip() for name in trimmed(next(self.rows(strict=False))[1])]

    def table(self) -> Table:
        columns, has_header = self.columns(), not self.numbered_columns
        return Table(str(self.file.path), columns, self.records, {}, None, self.delimiter, has_header, self.cells)

    def records(self, wanted: Sequence[str] = ()) -> Iterator[Record]:
        columns = self.columns()
        return ((place, dict(zip(columns, cells, strict=True))) for place, cells in self.cells())

    def cells(self) -> Iterator[tuple[str, list[str]]]:
        rows, columns = self.rows(), self.columns()
        header = [] if self.numbered_columns else next(rows)[1]
        for line, cells in rows:
            if len(cells) != len(columns) and (
                len(cells) < len(columns) or "".join(cells[len(columns) :]).strip("; \t")
            ):
                model = f"the header on line {self.first_line}" if header else "the table"
                advice = f"a text that holds {self.delimiter!r} or a line break must be in double quotes"
                advice = "remove it if it is a title or a note; " * (len(cells) == 1) + advice
                cause = f"{len(cells)} field(s), but {model} has {len(columns)}"
                raise InputError(f"{self.file.path}, line {line}: {cause}; {advice}")
            # Files that were joined end to end repeat their header.
            if len(columns) == 1 or [cells[0].removeprefix("\ufeff"), *cells[1:]] != header:
                yield f"line {line}", cells[: len(columns)]


def read_csv(file: TextFile, names: Collection[str], is_header: HeaderTest | None = None) -> Table:
    return dialect.table() if (dialect := find_dialect(file, names, is_header)) else Table(str(file.path), [])


def find_dialect(file: TextFile, names: Collection[str], is_header: HeaderTest | None) -> Dialect | None:
    """`names` are columns that the header may hold, which help to tell it from a title or from data.

    `is_header` takes a row and the next ones. With it the header is optional, and columns without one are "1", "2", ...
    """
    names = set(map(fold_name, names))
    usual, *others = _dialects(file)
    if not usual.sample:
        return None
    dialect = max([usual, *others], key=lambda dialect: _fitness(dialect, dialect is usual, names))
    lines, rows = zip(*dialect.sample, strict=True)
    start = _header_index(rows, names)
    header = [cell.strip().strip('"') for cell in trimmed(rows[start])]
    if is_header is None and not _is_named(header, names) and any(map(looks_like_data, header)):
        raise InputError(
            f"{file.path}, line {lines[start]}: {shown(dialect.delimiter.join(header))} looks like data; "
            "add a header row that names the columns, or pass --column if this is the header"
        )
    if is_header is None or is_header(header, list(rows[start + 1 :])):
        if start:
            logger.warning("%s: the header is on line %d; the title above it is left out", file.path, lines[start])
        padded = len(header) > 1 and dialect.quoted and all(cell.startswith(" ") for cell in rows[start][1:])
        names_of_rows = [row[0].strip('"') for row in rows[start + 1 :] if len(trimmed(row)) == len(rows[start]) + 1]
        are_counted = names_of_rows == numbered(max(2, len(rows) - start - 1))
        dialect = replace(dialect, first_line=lines[start], padded=padded, has_row_names=are_counted)
    else:
        # Only a header or numbers can show that the commas in a TSV are more than punctuation.
        if usual.delimiter == "\t" and not _share_of_numbers(rows):
            dialect = usual
        widths = Counter(width for _, cells in dialect.sample if (width := len(trimmed(cells))) > 1)
        uncommented = (line for line, cells in dialect.sample if len(cells) > 1 or not cells[0].startswith("# "))
        first_line, width = (next(uncommented), widths.most_common(1)[0][0]) if widths else (dialect.first_line, 1)
        dialect = replace(dialect, first_line=first_line, numbered_columns=width)
    return _settle_quoting(dialect) if not dialect.quoted and file.find('"') else dialect


def _dialects(file: TextFile) -> list[Dialect]:
    """The usual one for the file's type comes first. A TSV is not taken to be quoted until it shows that it is."""
    suffix = format_suffix(file.path)
    delimiters = "," if suffix in EXCEL_SUFFIXES else ",;\t|" if suffix == ".csv" else "\t,;|"
    delimiters += " " * (suffix not in (*CSV_SUFFIXES, *EXCEL_SUFFIXES) and _has_spaced_numbers(file))
    head = next(file.blocks(), "")
    delimiters = delimiters[0] + "".join(mark for mark in delimiters[1:] if mark in head)
    declared = re.match(r'"?sep=([^"\n])"?[,;\t]*\n', head, re.IGNORECASE)  # Excel's convention
    marks, first_line = (declared[1], 2) if declared else (delimiters, 1 + _comments(file))
    return [Dialect(file, mark, mark != "\t", first_line) for mark in marks]


def _has_spaced_numbers(file: TextFile) -> bool:
    lines = [line for _, line in islice(file.lines(), SAMPLE_ROWS)]
    spaced = [
        line
        for line in lines
        if re.search(r"(^| )-?[\d.]+(e[-+]?\d+)? +-?[\d.]+[\se]", line, re.I) and "\t" not in line
    ]
    return len(spaced) > len(lines) / 2


def _fitness(dialect: Dialect, is_usual: bool, names: set[str]) -> tuple[float, ...]:
    rows = [cells for _, cells in dialect.sample] or [[""]]
    start = _header_index(rows, names)
    is_split = len(rows[start]) > 1
    if not is_split and not is_usual:
        return ()  # a delimiter that the header lacks would only hide ragged rows
    is_tsv = is_usual and is_split and dialect.delimiter == "\t"  # sentences are full of commas, but not of tabs
    agreement = sum(len(cells) == len(rows[start]) for cells in rows[start:]) / len(rows)
    return is_tsv, _is_named(rows[start], names), is_split, _share_of_numbers(rows), agreement


def _share_of_numbers(rows: Sequence[list[str]]) -> float:
    """Returns the share of numbers among the last rows' first cells, or 0 if it is under a half."""
    cells = [cell for row in rows[-3:] for cell in trimmed(row)[:20]]
    return share if (share := sum(map(is_value, cells)) / max(1, len(cells))) >= 0.5 else 0


def _is_named(cells: list[str], names: set[str]) -> bool:
    return any(fold_name(cell).strip('"') in names for cell in cells)


def _header_index(rows: Sequence[list[str]], names: set[str]) -> int:
    """The header is the first row that holds an expected name or is as wide as the table. Titles are narrower."""
    filled = [sum(map(bool, map(str.strip, row))) for row in rows]
    # pandas and R leave the name of the first column, the index, empty.
    widths = [count + (count == len(row) - 1 and not row[0].strip()) for count, row in zip(filled, rows, strict=True)]
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        # Above a single column, a title cannot be narrower than the header.
        is_below_titles = max(widths[:index], default=0) < widths[index] or max(widths[index:]) == 1
        if is_below_titles and _is_named(row, names):
            return index
    usual_width = Counter(widths).most_common(1)[0][0]
    return next((index for index, width in enumerate(widths[:_MAX_TITLE_ROWS]) if width >= usual_width), 0)


def _settle_quoting(plain: Dialect) -> Dialect:
    """Spreadsheets and pandas quote the fields of a TSV, while most corpora use quotation marks as plain text."""
    quoted = replace(plain, quoted=True)
    plain_reach, quoted_reach = _reach(plain), _reach(quoted)
    if min(plain_reach, quoted_reach) < math.inf:  # if neither fits, the one that gets further names the real fault
        return quoted if quoted_reach > plain_reach else plain
    if plain.columns() != quoted.columns():
        return quoted
    first_quoted, is_escaped, is_all_quoted = None, False, bool(plain.numbered_columns) and len(plain.sample) > 1
    for line, cells in plain.rows():
        for cell in filter(None, cells):
            if _QUOTED_CELL.fullmatch(cell):
                first_quoted, is_escaped = first_quoted or line, is_escaped or '""' in cell
            elif '"' not in cell:
                is_all_quoted = False
            elif len(cells) == 1 and any("\n" in texts[0] for _, texts in quoted.rows()):
                raise InputError(
                    f"{plain.file.path}, line {line}: cannot tell whether the quotation mark is text or opens a "
                    "field of several lines; save the file as CSV or JSON Lines"
                )
            else:
                return plain
    if first_quoted and not (is_escaped or is_all_quoted):
        message = "%s, line %d: the quotation marks around a field are kept as text; if they are not, save it as CSV"
        logger.warning(message, plain.file.path, first_quoted)
    return quoted if is_escaped or is_all_quoted else plain


def _reach(dialect: Dialect) -> float:
    """The last line at which a good row starts, or infinity if the whole file can be read this way."""
    place = "line 0"
    try:
        for place, _ in dialect.records():  # noqa: B007
            pass
    except InputError:
        return int(place.split()[1])
    return math.inf
