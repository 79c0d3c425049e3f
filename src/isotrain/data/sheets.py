"""CSV, TSV and xlsx as rows: the header is searched for, below any title, and empty rows are no rows."""

import csv
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from isotrain import limits
from isotrain.data.rows import TOO_LONG, Row, Spelled, plain_name, select
from isotrain.data.streams import check_expansion, lines, open_text
from isotrain.errors import UserError, brief
from isotrain.terminal import log

# How far down a table's header may stand, below titles and notes.
_HEADER_SEARCH_ROWS = 20
_NEEDLESS_QUOTES = re.compile(r'(^|\t)"[^"\t\r\n,]+"(\t|\r|$)')


def _is_blank(cells: Sequence[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _header_score(cells: Sequence[Any], wanted: Collection[str]) -> tuple[int, int]:
    """The most wanted columns; failing that, it has several."""
    names = [plain_name(cell).strip('" ') for cell in cells if isinstance(cell, str)]
    return len(set(names) & set(wanted)), min(2, sum(map(bool, names)))


def _under_header(
    origin: str, unit: str, numbered: Iterator[tuple[int, Sequence[Any]]], wanted: Collection[str]
) -> Iterator[Row]:
    header = ["" if cell is None else str(cell) for cell in next(numbered, (0, []))[1]]
    selected = {name: header.index(column) for name, column in select(header, wanted, origin).items()}
    needed = max(selected.values(), default=0) + 1
    for number, cells in numbered:
        place = f"{origin}, {unit} {number}"
        if _is_blank(cells):
            continue
        if unit == "line" and (len(cells) < needed or not _is_blank(cells[len(header) :])):
            yield Row(place, {}, header, f"{len(cells)} fields, but the header has {len(header)}")
        else:
            values = {name: cells[at] if at < len(cells) else "" for name, at in selected.items()}
            yield Row(place, values, header, from_cells=True)


def read_csv(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(limits.ROW_CHARACTERS)
    with open_text(path) as file:
        top = list(islice(lines(file, path), _HEADER_SEARCH_ROWS)) or [""]

    def score(choice: tuple[int, str]) -> tuple[Any, ...]:
        cells = top[choice[0]].split(choice[1])
        return _header_score(cells, wanted), -choice[0], len(cells)

    above, delimiter = max(((line, each) for line in range(len(top)) for each in ",;\t|"), key=score)
    if len(header := top[above].split(delimiter)) == 1 and not header[0].startswith('"'):
        delimiter = "\t" if ".tsv" in path.name.lower() else ","
    if any(line.strip() for line in top[:above]):
        log.warning(f"{path}: the header is on line {above + 1}; the lines above it are not data")
    options: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    if delimiter == "\t" and not top[above].startswith('"') and _has_bare_quotes(path, above, len(header)):
        options["quoting"] = csv.QUOTE_NONE
    first = next((line for line in top[above + 1 :] if line.strip()), "")
    spaced = top[above].count(delimiter + " ")
    options["skipinitialspace"] = 0 < spaced == len(header) - 1 <= first.count(delimiter + " ")
    fence = ["```"] if top[0].startswith("```") else None
    numbered = ((line, cells) for line, cells in _csv_cells(path, above, options) if cells != fence)
    yield from _under_header(str(path), "line", numbered, wanted)


def _csv_cells(path: Path, above: int, options: dict[str, Any]) -> Iterator[tuple[int, list[str]]]:
    with open_text(path) as file:
        reader, line = csv.reader(islice(lines(file, path), above, None), **options), above + 1
        try:
            for cells in reader:
                yield line, cells
                line = above + reader.line_num + 1
        except csv.Error as error:
            problem = TOO_LONG if "field limit" in str(error) else f"not valid CSV: {error}"
            raise UserError(f"{path}, line {line}: {problem}") from None


def _has_bare_quotes(path: Path, above: int, width: int) -> bool:
    """Whether quotes are text in this TSV, as in Common Voice's: each line is a row, and no quoting would write it."""
    needless = False
    with open_text(path) as file:
        for line in islice(lines(file, path), above, None):
            if line.strip() and line.count("\t") != width - 1:
                return False
            needless = needless or ('"' in line and bool(_NEEDLESS_QUOTES.search(line)))
    try:
        rows = _csv_cells(path, above, {"delimiter": "\t", "strict": True})
        odd = {line: len(cells) for line, cells in rows if any("\t" in cell for cell in cells)}
    except UserError:
        return True
    if not needless and set(odd.values()) == {width}:
        problem = "a quote opens here and closes rows later, so it may be text or may join those rows into one"
        raise UserError(f"{path}, line {min(odd)}: {problem}; save the table as CSV or JSONL")
    return needless or bool(odd)


def read_xlsx(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """The one sheet that has the most wanted columns."""
    import openpyxl  # slow to import

    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it would lose on saving
            book = openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            found = []
            for sheet in book.worksheets:
                top = islice(_sheet_cells(path, sheet), _HEADER_SEARCH_ROWS)
                best = max(((_header_score(cells, wanted), -number) for number, cells in top), default=((0, 0), -1))
                found.append((*best, sheet))
            score, minus_row, sheet = max(found, key=lambda each: each[0])
            if len(alike := [each[2].title for each in found if each[0] == score and score[0]]) > 1:
                raise UserError(f"{path}: the sheets {' and '.join(alike)} all hold data; save each as its own file")
            if len(found) > 1 or minus_row < -1:
                log.info(f"{path}: reading the sheet {sheet.title} from its header in row {-minus_row}")
            cells = islice(_sheet_cells(path, sheet), -minus_row - 1, None)
            yield from _under_header(str(path), "row", cells, wanted)
    except UserError:
        raise
    except Exception as error:  # those of zip, of XML, and of whichever part of openpyxl met the damage
        raise UserError(f"{path}: can't be read as a workbook: {brief(error)}") from None


def _sheet_cells(path: Path, sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    from openpyxl.utils.escape import unescape

    def plain(cell: object) -> object:
        if isinstance(cell, float):
            return Spelled(f"{cell:.15g}")  # as a sheet shows it
        return "" if cell is None else unescape(cell) if isinstance(cell, str) else cell

    sheet.reset_dimensions()  # some programs state them wrongly
    for number, cells in enumerate(sheet.iter_rows(values_only=True), start=1):
        if number > limits.SHEET_ROWS:
            raise UserError(f"{path}: it has more than the limit for a sheet, {limits.SHEET_ROWS:,} rows")
        yield number, list(map(plain, cells))
