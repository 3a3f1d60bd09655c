"""Who reads what, in which order. Pure: no torch, no Lightning, no I/O.

Checkpoints refer to the order defined here, so a change to any result of this package needs a new
state format version.
"""

from .buffers import BufferState, Group, Item, Piece, index_of_item, pick, rejoined
from .files import FileGroup, FilesPlan, windows_of
from .hashing import Ints, Keys, bit_lengths, key_of, scramble, shuffled
from .holdout import SMALL_FILE, Draw, FileShapes, Held, Spread, by_blocks, by_value
from .holdout_by_row import by_row, with_neighbours
from .id_set import IdSet
from .mix.course import Course
from .mix.cycles import Cycles
from .mix.mixture import MixPhase, MixPlan, apportion
from .mix.patterns import OnePartPattern, Pattern
from .mix.rests import Rest
from .position import PassPosition, PastPhase, plan_index_of, rows_by_step
from .ranges import Ranges, find, narrowed, offsets_of
from .runs import Runs
from .sampling import mixing_of, sample_of_records
from .schedule import ENDLESS, Schedule, ScheduleByPart, Topology
from .shards import OPEN_UNITS
from .source import Plan
from .weights import Weights
