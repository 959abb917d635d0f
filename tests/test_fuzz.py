"""Seeded mutations of sound inputs. `WEBDATASET_MUTATIONS=100000` tries more of them."""

import os
import random
import re

import pytest

from fuzz.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore")

MUTATIONS = int(os.environ.get("WEBDATASET_MUTATIONS", 600))
EDGES = [b"\0" * 4, b"\xff" * 4, b"\xff" * 8, b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\x80"]
NUMBERS = [b"-1", b"0", b"1e999", b"9" * 10, b"9" * 19, b"9" * 5000, b"null", b"[]", b'"\\ud800"']


def mutated(rng, data):
    for _ in range(rng.choice([1, 1, 2, 4])):
        # Most of a tar is zeros, and most of what any file states comes at its start.
        filled = [match.start() for match in re.finditer(rb"[^\0]", data)] or [0]
        at = rng.choice([rng.choice(filled), rng.choice(filled[:60]), rng.randint(0, len(data))])
        number = re.match(rb"\d*", data[at:])[0]
        edge, elsewhere = rng.choice(EDGES), data[rng.choice(filled) :][: rng.randint(1, 20)]
        count, new = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, bytes([rng.choice(b"0179 \n\"',-.;=[]{}/LKSgx")])),
                (len(edge), edge),
                (len(number), rng.choice(NUMBERS)),
                (len(elsewhere), elsewhere),
                (0, elsewhere),
                (rng.choice([1, 4, len(data)]), b""),
            ]
        )
        data = data[:at] + new + data[at + count :]
    return data


@pytest.mark.parametrize("target", TARGETS)
def test_only_our_own_errors_come_out(target):
    fuzz, make_seeds = TARGETS[target]
    rng, seeds = random.Random(0), list(make_seeds())
    for data in [*seeds, *(mutated(rng, rng.choice(seeds)) for _ in range(MUTATIONS))]:
        try:
            fuzz(data)
        except BaseException as error:
            error.add_note(f"The input: {data!r:.3000}")
            raise
