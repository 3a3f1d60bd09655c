"""What a source is, what it gives, and what can be asked of it. Built-in sources and users' build on this alone."""

from .arguments import KeepsArguments, holds_objects, restored, storable
from .chunk import Chunk, concat_chunks
from .columns import ArrayRows, Columns, NarrowRows, Numbers
from .conversion import BulkError, as_rows, decode_rows, is_arrow_table, rows_of
from .doubts import warn_of, why_fewer_files
from .files.agreement import Groups
from .files.file_layout import Block, FileLayout, as_listed
from .files.file_list import FileList
from .files.headings import TEXT, Fit, note_columns
from .files.indexing import sample_of
from .files.paths import PathSource, file_names_of, paths_of
from .files.questions import first_columns_of, mixes_finely, unpacks
from .files.source import FileSource
from .files.unpacking import Written
from .indexed import IndexedSource, Stored, Subset, Wrapped
from .layout import FACTS_OF_FORM, HEADER_FACT, KEY_BYTES, KEY_CONTENT, PAIRS_FACT, ChangeOfPart, Fetchable, Layout
from .ragged import Ragged
from .rows import ColumnMap, Mixed, Records, Rows, concat, pick
from .source import Data, Index, Paths, RawBlock, Source, decoder, decodes_randomly, given_leaves, is_built_in
