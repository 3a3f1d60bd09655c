"""What a source is, what it gives, and what can be asked of it. Built-in sources and users' build on this alone."""

from .agreement import Groups
from .arguments import KeepsArguments, holds_objects, restored, storable
from .chunk import Chunk, concat_chunks
from .columns import ArrayRows, Columns, NarrowRows, Numbers
from .conversion import BulkError, as_rows, decode_rows, is_arrow_table, rows_of
from .doubts import warn_of, why_fewer_files
from .file_layout import Block, FileLayout, as_listed
from .file_list import FileList
from .files import FileSource, PathSource, file_names_of, first_columns_of, mixes_finely, paths_of, unpacks
from .headings import TEXT, Fit, note_columns
from .indexed import IndexedSource, Subset, Wrapped
from .indexing import sample_of
from .layout import FACTS_OF_FORM, HEADER_FACT, KEY_BYTES, KEY_CONTENT, PAIRS_FACT, ChangeOfPart, Fetchable, Layout
from .rows import ColumnMap, Records, Rows, concat, pick
from .source import Data, Index, Paths, RawBlock, Source, decoder, decodes_randomly, given_leaves, is_built_in
from .unpacking import Written
