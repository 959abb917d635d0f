import numpy as np
from numpy.typing import NDArray

def walk(file: int, start: int, members: NDArray[np.int64], names: NDArray[np.uint8], /) -> int:
    """Writes a row for each member, with the fields of `Member` in `reads.c`. Gives their count."""

def gather(file: int, ranges: NDArray[np.int64], target: NDArray[np.uint8], /) -> bool:
    """Each row of `ranges` has the fields of `Range`. False unless all of them were read."""
