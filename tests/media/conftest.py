from types import SimpleNamespace

import pytest

from webdataset_builder._media import jpeg


@pytest.fixture(params=["kernel", "no kernel"])
def jpeg_path(request, monkeypatch):
    """Runs a test with the kernel and without. `factors` tells how each decode has shrunk."""
    factors, kernel, pixels = [], jpeg.kernel, jpeg.Jpeg.pixels

    def noted_decode(jobs):
        factors.extend(factor for *_, factor, _ in jobs)
        return kernel.decode(jobs)

    def noted_pixels(self, factor=1):
        factors.append(factor)
        return pixels(self, factor)

    if request.param == "kernel" and not kernel:
        pytest.skip("the kernel is not built")
    noting = SimpleNamespace(decode=noted_decode)
    monkeypatch.setattr(jpeg, "kernel", noting if request.param == "kernel" else None)
    monkeypatch.setattr(jpeg.Jpeg, "pixels", noted_pixels)
    return SimpleNamespace(factors=factors)
