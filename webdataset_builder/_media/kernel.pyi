import numpy as np
from numpy.typing import NDArray

_Corners = tuple[float, float, float, float]

def decode(jobs: list[tuple[memoryview, NDArray[np.uint8], _Corners, int, float]], /) -> bytes:
    """Jobs have the fields of `Job` in `kernel.c`. The result has an `Outcome` for each."""
