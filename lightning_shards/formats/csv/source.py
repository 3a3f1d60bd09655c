"""Tables of text: CSV and TSV."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from ...base.errors import DataError, OptionError, ShardsError
from ...contract import Block, Groups, Index, Paths, Rows, decoder, note_columns
from ...storage.datafile import DataFile
from ..text.lines import ChunkBlocks, LineSource, newline_of, split_lines
from .header import CsvHeader, HeaderFinder, newline_in
from .options import TableOptions, checked_options, checked_types
from .quotes import lacks_quoting, note_quotes, refuse_backslashes, refuse_unlike_quoting
from .records import RowKinds
from .schema import Schema, cells_of, check_columns, may_lack_quoting, schema_of
from .splitter import LARGE, RowSplitter

_HEAD = 1 << 16


class Csv(LineSource):
    r"""Reads CSV and TSV files. A record is one row, as a dict by column name.

    Every cell is a `str`, even one that looks like a number, unless you give `types`.
    Blank lines are ignored, but between the rows of a single column they are empty cells.

    Args:
        paths: A path, glob, folder or URL, or a list of those.
        delimiter: The characters between cells, or "whitespace" for any run of spaces and tabs. None chooses among
            comma, semicolon, tab and `|`, from each file's first rows or its `sep=` line. Without a header, one
            that you give is taken as it is, so write ", " to drop a space after it.
        skip_lines: How many lines to skip at the top of each file, blank ones too, before any header. With None, lines
            above a header that are clearly a title are skipped, and doubtful ones are an error that says what to pass.
        quoting: Whether quotes enclose cells. Pass False for a file written without quoting, as many TSV files are.
            None is like True, but a tab-separated file with a quote that encloses no cell is read as written, and
            quotes that may mean something else are an error.
        quotechar: The character that encloses a cell.
        escapechar: A character that makes the next one plain text, in quotes or not. Spark writes a backslash.
        header: Whether each file's first row is a header. None means that it is, unless you give `names`, and then a
            first row that looks like data is an error. With False and no `names`, the keys are "0", "1" and so on.
        names: A name for each column. With `header=True`, they replace the names in the header.
        columns: The columns to read, in this order. Every file must have them. None means all. The names of the others
            may be missing or repeated.
        fill: The text to use for the missing cells of a short row. With None, a short row is a bad record.
        types: A NumPy number type for all columns, such as "float32", or a dict of those by column name. An empty or
            `NA` cell is NaN as a float. Any other that does not parse makes its row a bad record. `transform_batch`
            gets arrays of these types. Without that hook, integers become int64. It needs pyarrow. The dict may name
            a column that evaluation data lacks. Give ids no float type: float32 rounds whole numbers above 16,777,216.
        **options: `encoding`, as in `TextLines`, and the options that all file formats share. See `FileSource`.

    Example:
        >>> _ = Path("reviews.csv").write_text("text,stars\ngood,5\nbad,1\n")
        >>> source = Csv("reviews.csv", types={"stars": "int64"})
        >>> list(ShardedDataModule(source, shuffle=False).loader("train"))
        [{'text': ['good', 'bad'], 'stars': tensor([5, 1])}]
    """

    suffixes = (".csv", ".tsv")
    scan_version = 4
    _notes_columns = _has_fixed_columns = True
    _if_columns_differ = " If a file has no header, give Csv(..., names=[...]), and leave header= out."

    def __init__(
        self,
        paths: Paths,
        *,
        delimiter: str | None = None,
        skip_lines: int | None = None,
        quoting: bool | None = None,
        quotechar: str = '"',
        escapechar: str | None = None,
        header: bool | None = None,
        names: list[str] | None = None,
        columns: list[str] | None = None,
        fill: str | None = None,
        types: str | dict[str, str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(paths, **options)
        given = TableOptions(quotechar, escapechar, header, names, columns, fill, types)
        self._table_options = checked_options(delimiter, given)
        if skip_lines is not None and (type(skip_lines) is not int or skip_lines < 0):
            raise OptionError(f"skip_lines={skip_lines!r} must be the number of lines above the header.")
        if quoting is not None and not isinstance(quoting, bool):
            raise OptionError(f"quoting={quoting!r} must be True, False or None. For csv.QUOTE_NONE, give False.")
        self.delimiter, self.skip_lines, self.quoting = delimiter, skip_lines, quoting

    @classmethod
    def _in_plain_values(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """`np.float32` is saved by its name."""
        with suppress(KeyError, OptionError):
            return arguments | {"types": checked_types(arguments["types"])}
        return arguments

    def scan_options(self) -> dict[str, Any]:
        stated = self._table_options.stated()
        return super().scan_options() | {"table options": stated, "header": self._table_options.header}

    def index(self, cache_dir: Path) -> Index:
        if self._table_options.types:
            # Nothing else would miss pyarrow before a worker does.
            _typed_blocks()
        return super().index(cache_dir)

    def scan(self, file: DataFile) -> Iterator[Block]:
        offset, options = self._sniff(file), self._table_options
        header, head = self._find_header(file, offset)
        if header is None:
            if self.skip_lines and head.strip():
                missing = "header" if options.has_header else "row"
                raise DataError(
                    f"{file.name} has no {missing} after its first {self.skip_lines} lines. Lower skip_lines."
                )
            return iter(())
        check_columns(file.name, "columns", options.columns or (), header.names + self._folder_keys())
        note_columns(file, options.columns or header.names)
        # The notes are part of the fingerprint, and these options change what the same bytes mean.
        file.notes.update(header._asdict(), quoting=self.quoting)
        file.notes.update(options.stated())
        if replaced := file.notes.pop("replaced"):
            file.findings["header"] = replaced
        if self._counts_as_released:
            file.findings["as released"] = True
        scan_rows = self._scan_lines if self._counts_as_released else self._scan_rows
        start = header.end
        top = sum(map(len, split_lines(head[:start], newline_of(file))[: self.skip_lines or 0]))
        # With no header, a lone column may start with nulls.
        if header.width == 1 and head[top:start].isspace() and not self._counts_as_released:
            start, file.findings["empty rows"] = top, True
        return scan_rows(file, offset + start, head.count(newline_of(file), 0, start) + 1)

    def read_blocks(self, file: DataFile, blocks: Sequence[Block]) -> Iterator[Sequence[Any]]:
        splitter = self._splitter(file)
        with_bytes = zip(blocks, self._bytes_of(file, blocks), strict=True)

        def rows_in(block: Block, data: bytes) -> list[bytes]:
            rows = splitter.split(data)
            return rows if len(rows) == block.records else [rows[at] for at in self._places(file, block, rows)]

        if self._table_options.types:
            yield from _typed_blocks()(splitter.schema, with_bytes, rows_in)
        else:
            yield from (list(zip(repeat(splitter.schema), rows_in(block, data))) for block, data in with_bytes)

    def locate_in(self, file: DataFile, block: Block, row: int) -> str:
        (data,) = self._bytes_of(file, [block])
        rows = self._splitter(file).split(data)
        start = sum(map(len, rows[: self._places(file, block, rows)[row]]))
        return f"line {block.line + data.count(newline_of(file), 0, start)}"

    def _first_record(self, file: DataFile, block: Block) -> object:
        splitter, (data,) = self._splitter(file), self._bytes_of(file, [block])
        rows = splitter.split(data)
        records = (rows[at] for at in self._places(file, block, rows))
        return next((row for row in records if not splitter.schema.dialect.is_blank(row)), b"")

    def _decode_all(self, raws: Sequence[Any]) -> Sequence[Any]:
        if self._table_options.types:
            return raws
        return [dict(zip(schema.keys, cells_of(schema, row))) for schema, row in raws]  # noqa: B905 - as in `decode`

    @decoder(bulk=_decode_all, random=False)
    def decode(self, raw: Any) -> dict[str, Any]:
        if self._table_options.types:
            return raw  # It was parsed with its block.
        schema, row = raw
        return dict(zip(schema.keys, cells_of(schema, row)))  # noqa: B905 - a keyword slows the call

    def _counts_anew(self, file: DataFile) -> bool:
        return "headers" in file.notes or not {"empty rows", "unquoted"}.isdisjoint(file.findings)

    def _folder_keys(self) -> list[str]:
        return list(self._folder_values.found) if self._folder_values else []

    def _chosen_part(self) -> object:
        return self._table_options.columns

    def _check_training_columns(self, groups: Groups) -> None:
        if groups and isinstance(types := self._table_options.types, dict):
            present = list(dict.fromkeys(name for heading, _ in groups for name in heading.types))
            check_columns(groups[0][1][0].name, "types", types, present + self._folder_keys())

    def _finished(self, index: Index) -> Index:
        refuse_unlike_quoting(index.details.files)
        return index

    def _scan_rows(self, file: DataFile, offset: int, line: int) -> Iterator[Block]:
        """Only the end of a file shows whether it quotes, and which of its empty rows are between others."""
        blocks = list(self._scan_lines(file, offset, line))
        if lacks_quoting(file):
            file.findings["unquoted"] = True
            file.findings.pop("empty_at_end", None)
            blocks = list(self._scan_lines(file, offset, line))
        surplus = file.findings.pop("empty_at_end", 0)
        while surplus:
            last = blocks.pop()
            if last.records > surplus:
                blocks.append(last._replace(records=last.records - surplus))
            surplus = max(surplus - last.records, 0)
        yield from blocks

    def _places(self, file: DataFile, block: Block, rows: list[bytes]) -> list[int]:
        places = RowKinds(file, self._schema(file)).places(rows, block.records)
        if places is None:
            raise file.stored.changed()
        return places

    def _find_header(self, file: DataFile, offset: int) -> tuple[CsvHeader | None, bytes]:
        """With the whole lines that were read for it."""
        head = rest = b""
        limit, stated = self.max_record_bytes, (self.delimiter, self.quoting is not False, self._table_options)
        with self._open_text(file, offset, _HEAD) as stream:
            while True:
                size = len(head) + len(rest)
                wanted = max(_HEAD, min(size, limit + 1 - size))
                head, rest = b"".join([head, rest, stream.read(wanted)]), b""
                final, full = len(head) < size + wanted, len(head) > limit
                newline = newline_in(head if final else head.rstrip(b"\r"), *stated)
                end = len(head) if final else head.rfind(newline) + 1
                head, rest = head[:end], head[end:]
                header = HeaderFinder(
                    file.name, head, newline, file.notes["encoding"], *stated, limit, not (final or full)
                ).find(self.skip_lines)
                # A title shows only against the rows below it.
                if final or (header and (full or head.count(newline, header.end) > 3)):
                    break
                if full:
                    raise self._too_large(file, f"line {head.count(newline) + 1}")
        if newline == b"\r":
            file.notes["cr"] = True
        return header, head

    def _cut_chunk(self, file: DataFile, offset: int, data: bytes, line: int, final: bool) -> ChunkBlocks:
        """Here one row may have millions of lines."""
        splitter, used = self._splitter(file), 0
        dialect, kinds = splitter.schema.dialect, RowKinds(file, splitter.schema)
        if len(data) > LARGE:
            for starts, first in splitter.rows_by_block(data, line, final, self._block_bytes(file)):
                count, begin, used = kinds.count(data, starts).sum(), used, int(starts[-1])
                yield Block(int(count), offset + begin, used - begin, first, "recode" in file.notes)
            next_line = line + data.count(newline_of(file), 0, used)
        else:
            starts, numbers = splitter.rows(data, line, final)
            yield from self._cut(file, offset, starts, numbers, kinds.count(data, starts))
            used, next_line = int(starts[-1]), int(numbers[-1])
        if self.quoting is None and dialect.quoting and not dialect.escape:
            refuse_backslashes(file.name, dialect, data, used, line)
        if dialect.quoting and may_lack_quoting(dialect, self.quoting):
            note_quotes(file, data, used, line)
        return used, next_line

    def _schema(self, file: DataFile) -> Schema:
        return schema_of(file, self.quoting, self._table_options, self._folder_values)

    def _splitter(self, file: DataFile) -> RowSplitter:
        return RowSplitter(file.name, self._schema(file), self._longest_line, partial(self._too_large, file))


def _typed_blocks() -> Callable[..., Iterator[Rows]]:
    try:
        import pyarrow.csv  # noqa: F401
    except ImportError as error:
        raise ShardsError(f"Csv needs pyarrow for types= ({error}). Install it with `pip install pyarrow`.") from error
    from .typed import typed_blocks

    return typed_blocks
