"""Fuzzes one parser, guided by coverage. It needs `pip install atheris`.

    python -m fuzz TARGET -max_total_time=600

The path of a finding is printed, and `python -m fuzz TARGET PATH` replays it. The tests make a
short seeded run of the same targets.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["webdataset_builder"]):
    from fuzz.targets import TARGETS

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"usage: python -m fuzz {{{','.join(TARGETS)}}} [libFuzzer's arguments]")
fuzz, seeds = TARGETS[sys.argv[1]]
corpus = Path(tempfile.mkdtemp(prefix=f"fuzz-{sys.argv[1]}-"))
for number, seed in enumerate(seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
warnings.simplefilter("ignore")
# Files among the arguments are findings to replay, and libFuzzer takes no folder with them.
is_replay = any(Path(argument).is_file() for argument in sys.argv[2:])
folders = [] if is_replay else [f"-artifact_prefix={corpus}/", str(corpus)]
# Under instrumentation, and only there, each run of the bulk parser keeps about 5 kB.
limits = ["-timeout=20", "-rss_limit_mb=8192"]
atheris.Setup([sys.argv[0], *limits, *sys.argv[2:], *folders], fuzz)
atheris.Fuzz()
