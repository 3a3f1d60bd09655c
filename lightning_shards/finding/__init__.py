"""From paths, globs, folders, zips and URLs to files: the walk, and what a folder gives."""

from .braces import has_braces
from .discovery import WholeZips, file_beside, find_files, refuse_empty_shards
from .disk import absolute, find_every_file, first_suffix_in
from .listings import Listings, current_listings, listing_once
from .selection import OnlyMediaError, advice_on, advice_on_chunks, folder_of
from .split_folders import LOOSE_WORDS, find_splits, split_of
from .whole_files import in_background, path_in_zip, read_whole
from .zips import split_at_zip
