import pytest


@pytest.fixture
def small_parts(use_sizes):
    """A part holds about three samples, and a window is handed out in several steps."""
    use_sizes(first_part=4096, part=12_000, smallest_part=12_000, step=300, resharded_span=20_000)
