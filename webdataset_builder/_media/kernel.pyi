import numpy as np
from numpy.typing import NDArray

def decode(
    jobs: list[tuple[bytes, NDArray[np.uint8], tuple[float, float, float, float], int, float]], /
) -> bytes:
    """Jobs have the fields of `Job` in `kernel.c`. The result has an `Outcome` for each."""
