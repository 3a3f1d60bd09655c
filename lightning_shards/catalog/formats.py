"""The built-in formats. A line here exports one, gives it its extensions in a folder, and adds it to the command."""

# isort: off
from ..formats.json.source import JsonLines as JsonLines
from ..formats.text.source import TextLines as TextLines
from ..formats.csv.source import Csv as Csv
from ..formats.parquet.source import Parquet as Parquet
from ..formats.arrow.source import Arrow as Arrow
from ..formats.arrays import Arrays as Arrays
from ..formats.tar.source import Tar as Tar
from ..formats.tokens.source import Tokens as Tokens
from ..formats.files.source import Files as Files
