"""Events, rows, injections, their tables and the parameters: checked, and still on the host."""

# Pickles of released versions name these classes here.
from .events import Events, Injections, Rows
from .sources import HeldSource, LazySource, Piece
