import pytest

from webdataset_builder._reader import part, reader, shuffle, stream


@pytest.fixture
def small_parts(monkeypatch):
    """A part holds about three samples, and a window is handed out in several steps."""
    monkeypatch.setattr(part, "FIRST_PART", 4096)
    monkeypatch.setattr(reader, "PART_SIZE", 12_000)
    monkeypatch.setattr(reader, "SMALLEST_PART_SIZE", 12_000)
    monkeypatch.setattr(shuffle, "STEP_BYTES", 300)
    monkeypatch.setattr(stream, "RESHARD_BYTES", 20_000)
