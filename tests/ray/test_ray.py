import subprocess
import sys
from pathlib import Path

import pytest

# Ray probes cloud metadata addresses as it starts, so it gets a network with nothing but loopback.
LOOPBACK_ONLY = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def test_on_a_real_local_ray():
    if sys.platform != "linux" or subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
        pytest.skip("network namespaces are not available")
    inside = Path(__file__).with_name("inside_namespace.py")
    command = [
        *LOOPBACK_ONLY,
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "--show-capture=no",
        str(inside),
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
