"""For any dialect that the options can state, the records are those of Python's `csv`, wherever the file is cut."""

import csv
import io

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import Csv
from tests.formats.csv_files import saved
from tests.formats.cutting import CUTS, cut_small
from tests.reading import indexed_of, read_all

NAMES = ["x", "y", "z"]


@st.composite
def dialects(draw):
    """Our options, and the `csv` module's. It has one character between cells, so it gets the first of ours."""
    delimiter = draw(st.sampled_from([",", ";", "\t", "|", " ", "^", "::", ", ", "<>", "whitespace"]))
    quotechar, escapechar = draw(st.sampled_from("\"'`")), draw(st.sampled_from([None, "\\", "]"]))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE]))
    ours = {"quotechar": quotechar, "escapechar": escapechar}
    theirs = ours | {"quoting": quoting, "doublequote": not escapechar or draw(st.booleans())}
    if quoting == csv.QUOTE_NONE:
        theirs["quotechar"] = None
    theirs["delimiter"] = " " if delimiter == "whitespace" else delimiter[0]
    return ours | {"delimiter": delimiter, "quoting": quoting != csv.QUOTE_NONE}, theirs


@st.composite
def cells(draw, ours, theirs):
    """One cell as the `csv` module writes it."""
    letters = set("a é\t,;:>\"'`\\]\r\n" + theirs["delimiter"])
    if not ours["quoting"] and not ours["escapechar"]:
        letters -= set("\r\n" + theirs["delimiter"])
    aligned = ours["delimiter"] == "whitespace"
    # Between spaces, neither a tab nor an empty cell can do without quotes.
    needs_care = aligned and theirs["quoting"] != csv.QUOTE_ALL
    cell = draw(st.text(sorted(letters - {"\t"} if needs_care else letters), min_size=needs_care, max_size=5))
    text = io.StringIO(newline="")
    # With CRLF as its ending, a writer protects both characters.
    csv.writer(text, **theirs).writerow([cell, "_"])
    return text.getvalue().rpartition(theirs["delimiter"])[0]


@st.composite
def files(draw):
    """A file, our options for it, and its records with their lines."""
    ours, theirs = draw(dialects())
    width, ending = draw(st.integers(1, 3)), draw(st.sampled_from(["\n", "\r\n", "\r"]))
    names, naming = NAMES[:width], draw(st.sampled_from(["header", "names", "both", "neither"]))
    ours["fill"] = draw(st.sampled_from([None, "", "?"] if naming != "neither" else [None]))
    ours["header"], ours["names"] = naming in ("header", "both"), names if naming in ("names", "both") else None
    keys = list(map(str, range(width))) if naming == "neither" else names
    ours["columns"] = draw(st.none() | st.lists(st.sampled_from(keys), min_size=1, unique=True))
    ours["skip_lines"] = draw(st.integers(0, 2))

    def line_of(row):
        if ours["delimiter"] != "whitespace":
            return ours["delimiter"].join(row) + ending
        gap, margin = draw(st.text(" \t", min_size=1, max_size=3)), draw(st.text(" \t", max_size=2))
        return margin + gap.join(row) + margin + ending

    text = f"A title{ending}" * ours["skip_lines"]
    text += line_of(names if naming == "header" else "pqr"[:width]) if ours["header"] else ""
    shortest, wanted, kept = width if ours["fill"] is None else 1, [], 0
    for row in draw(st.lists(st.lists(cells(ours, theirs), min_size=shortest, max_size=width), max_size=6)):
        line = line_of(row)
        is_filled = line.strip(" \t\r\n" + (ours["delimiter"] if len(ours["delimiter"]) == 1 else ""))
        # A row of empty cells is a record if a filled row follows it.
        if is_filled or (len(row) == width and ours["delimiter"] != " " and len(ours["delimiter"]) == 1):
            stream = io.StringIO(theirs["delimiter"].join(row) + ending, newline="")
            read = csv.DictReader(stream, keys, restval=ours["fill"], strict=True, **theirs)
            # It passes over a blank line, which in a lone column is an empty cell.
            (record,) = list(read) or [{keys[0]: ""}]
            wanted.append(({key: record[key] for key in ours["columns"] or keys}, text.count(ending[-1]) + 1))
        text, kept = text + line, len(wanted) if is_filled else kept
    return text, ours, wanted[:kept]


@settings(max_examples=300)
@given(files(), CUTS)
def test_records_and_their_lines_match_the_csv_module(tmp_path_factory, file, cuts):
    text, options, wanted = file
    if not wanted:
        return
    source = Csv(saved(tmp_path_factory.mktemp("csv"), text), **options)
    with cut_small(Csv, *cuts):
        assert repr(read_all(source)) == repr([record for record, _ in wanted])
        indexed = indexed_of(source)
    assert [indexed.locate(record).rpartition(" ")[2] for record in range(len(wanted))] == [
        str(line) for _, line in wanted
    ]
