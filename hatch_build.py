"""Compiles the JPEG kernel as the package is installed. Where that fails, the package does without.

It takes Linux on x86-64 or Arm, a C compiler, and the headers and static library of libjpeg-turbo.
Run as a script, this compiles the kernel in place or to the given file, and fails if it cannot.
`CC`, `CFLAGS` and `LDFLAGS` are honoured.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
SOURCE = Path("webdataset_builder/_media/kernel.c")
KERNEL = SOURCE.with_suffix(".abi3.so")


def compile_kernel(output: Path) -> None:
    def setting(name: str, default: str = "") -> list[str]:
        return shlex.split(os.environ.get(name, default))

    output.unlink(missing_ok=True)
    command = [
        *setting("CC", "cc"),
        *("-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"),
        *(["-mavx2"] if platform.machine() == "x86_64" else []),
        *("-isystem", sysconfig.get_path("include"), *setting("CFLAGS")),
        *(str(ROOT / SOURCE), "-o", str(output), *setting("LDFLAGS")),
        # Static and hidden, it needs no system library and cannot clash with Pillow's libjpeg.
        *("-l:libjpeg.a", "-Wl,--exclude-libs,ALL", "-lm"),
    ]
    subprocess.run(command, check=True)


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        output = ROOT / KERNEL if version == "editable" else Path(self._scratch.name, KERNEL.name)
        try:
            compile_kernel(output)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Installing without the JPEG kernel: {error}")
            return
        if version != "editable":
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"cp311-abi3-{system}")
            build_data["force_include"][str(output)] = KERNEL.as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


if __name__ == "__main__":
    compile_kernel(Path(sys.argv[1]) if sys.argv[1:] else ROOT / KERNEL)
