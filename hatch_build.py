"""Compiles the two C modules as the package is installed. It does without any that fails.

That takes Linux and a C compiler. The JPEG kernel also takes x86-64 or Arm, and the headers and
static library of libjpeg-turbo. Run as a script, this compiles both in place or into the given
folder, and fails if it cannot. `CC`, `CFLAGS` and `LDFLAGS` are honoured.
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
# Each source, with the flags that only it needs.
SOURCES = {
    Path("webdataset_builder/_storage/reads.c"): [],
    Path("webdataset_builder/_media/kernel.c"): [
        *(["-mavx2"] if platform.machine() == "x86_64" else []),
        # Static and hidden, it needs no system library and cannot clash with Pillow's libjpeg.
        *("-ffp-contract=off", "-l:libjpeg.a", "-Wl,--exclude-libs,ALL", "-lm"),
    ],
}


def compiled(source: Path, folder: str | None) -> Path:
    """The module, in the folder or else beside its source."""

    def setting(name: str, default: str = "") -> list[str]:
        return shlex.split(os.environ.get(name, default))

    output = Path(folder or ROOT / source.parent, f"{source.stem}.abi3.so")
    output.unlink(missing_ok=True)
    command = [
        *(*setting("CC", "cc"), "-O3", "-shared", "-fPIC", "-fvisibility=hidden"),
        *("-isystem", sysconfig.get_path("include"), *setting("CFLAGS")),
        *(str(ROOT / source), "-o", str(output), *setting("LDFLAGS"), *SOURCES[source]),
    ]
    subprocess.run(command, check=True)
    return output


class CompilerHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        for source in SOURCES if sys.platform == "linux" else ():
            try:
                module = compiled(source, None if version == "editable" else self._scratch.name)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"Installing without {source.name}: {error}")
                continue
            if version != "editable":
                system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"cp311-abi3-{system}")
                build_data["force_include"][str(module)] = source.with_name(module.name).as_posix()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


if __name__ == "__main__":
    for source in SOURCES:
        compiled(source, sys.argv[1] if sys.argv[1:] else None)
