"""The C modules under the sanitizers, and a wheel without them."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def test_the_sanitizers_find_nothing(tmp_path):
    """The tests that call the modules directly run again, on a build that checks itself."""
    flags = "-O1 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    build = [sys.executable, CHECKOUT / "hatch_build.py", tmp_path]
    subprocess.run(build, env=os.environ | {"CFLAGS": flags}, check=True)
    files = [f"{CHECKOUT}/tests/{name}.py" for name in ("media/test_kernel", "storage/test_reads")]
    program = (
        "import sys, kernel, reads, pytest\n"
        "sys.modules['webdataset_builder._media.kernel'] = kernel\n"
        "sys.modules['webdataset_builder._storage.reads'] = reads\n"
        "from webdataset_builder._media import jpeg\n"
        "from webdataset_builder._storage import local\n"
        "assert jpeg.kernel is kernel and local.reads is reads\n"
        f"sys.exit(pytest.main([*{files}, '-qs', '-k', 'test_pixels or test_what or test_reads']))"
    )
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    # Python's own allocator would hide an overrun, and Python leaves much unfreed at its exit.
    checked = {"LD_PRELOAD": runtime, "PYTHONMALLOC": "malloc", "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-c", program]
    subprocess.run(command, cwd=tmp_path, env=os.environ | checked, check=True)


@pytest.mark.parametrize("lack", [{"CC": "no-such-compiler"}, {"CFLAGS": "-nostdinc"}])
def test_a_wheel_is_built_without_a_compiler_or_headers(tmp_path, lack):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=CHECKOUT, env=os.environ | lack, check=True)
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "webdataset_builder/_media/jpeg.py" in names
    assert not [name for name in names if name.endswith(".so")]
