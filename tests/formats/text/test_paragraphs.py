import gzip
import pickle
import re
import tracemalloc
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_shards import TextLines
from lightning_shards.base.errors import DataError, OptionError
from tests.formats.cutting import CUTS, cut_small, first_fault
from tests.formats.text.test_json_array import saved
from tests.formats.text.test_lines import SAVED_AS
from tests.reading import indexed_of, read_all

SENTENCES = ["\n".join(f"  wört{i}\tB-PER " for _ in range(i % 7 + 1)) for i in range(400)]


def paragraphs(folder, text, **options):
    return TextLines(saved(folder, text, "a.txt"), records="paragraphs", **options)


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_record_is_the_lines_between_blank_ones(tmp_path, form):
    source = paragraphs(tmp_path, SAVED_AS[form]("\n" + "\n \t\n\n".join(SENTENCES) + "\n"))
    assert read_all(pickle.loads(pickle.dumps(source))) == SENTENCES


def test_lines_and_paragraphs_have_their_own_index_and_fingerprint(tmp_path):
    source = paragraphs(tmp_path, "a\nb\n\nc")
    assert read_all(source) == ["a\nb", "c"]
    assert read_all(TextLines(source.paths, records="lines")) == read_all(source.paths) == ["a", "b", "", "c"]
    assert indexed_of(source).fingerprint()["content"] != indexed_of(source.paths).fingerprint()["content"]


def test_another_kind_of_record_is_refused():
    with pytest.raises(OptionError, match='"lines" or "paragraphs"'):
        TextLines("a.txt", records="sentences")


def test_a_bad_paragraph_is_named_by_its_first_line(tmp_path):
    assert re.search(r"a\.txt, line 4: .*encoding=", first_fault(paragraphs(tmp_path, b"a\n\n\nb\ncaf\xe9\n\nc")))


def test_a_file_with_no_blank_line_is_refused_without_being_held(tmp_path):
    source = paragraphs(tmp_path, gzip.compress(b"a\n\n") + gzip.compress(b"word\tO\n" * 100_000) * 100)
    source.max_record_bytes = 32 << 20
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"a\.txt, line 3: .*max_record_bytes.*leave out records="):
            indexed_of(source)
        assert tracemalloc.get_traced_memory()[1] < source.max_record_bytes
    finally:
        tracemalloc.stop()


@given(st.text("aé \t\r\n\n", max_size=60), st.booleans(), CUTS)
def test_paragraphs_match_a_plain_loop_wherever_the_file_is_cut(tmp_path_factory, text, compress, cuts):
    text = text if "\n" in text else text + "\n"
    lines = enumerate(text.replace("\r\n", "\n").split("\n"), 1)
    groups = [list(group) for filled, group in groupby(lines, lambda line: bool(line[1].strip())) if filled]
    source = paragraphs(tmp_path_factory.mktemp("text"), gzip.compress(text.encode()) if compress else text)
    with cut_small(TextLines, *cuts):
        assert read_all(source) == ["\n".join(line for _, line in group) for group in groups]
        indexed = indexed_of(source)
    places = [indexed.locate(record).rpartition(" ")[2] for record in range(indexed.records)]
    assert places == [str(group[0][0]) for group in groups]
