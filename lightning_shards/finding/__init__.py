"""From paths, globs, folders, zips and URLs to files: the walk, and what a folder gives."""

from .accounting import accounted_for, by_path, paths_below
from .braces import has_braces
from .copies import identity_of, refuse_snapshots
from .discovery import WholeZips, file_beside, find_files, refuse_empty_shards
from .disk import EveryFile, absolute, find_every_file, first_suffix_in, may_overlap
from .left_out import folder_of, left_out_of, refuse_unknown, summed_up
from .listings import Listings, current_listings, listing_once, remembered
from .partitions import Partitions, partitioned_roots, partitions_among
from .selection import OnlyMediaError, advice_on, advice_on_chunks, is_known_binary
from .split_folders import FoundSplits, search_splits
from .split_names import read_name, several_splits
from .whole_files import in_background, path_in_zip, read_whole
from .zips import split_at_zip
