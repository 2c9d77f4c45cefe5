from random import Random

import pytest
from parsers import PARSERS

AWKWARD = [b"\xff" * 8, b"\0" * 8, b"-", b"9" * 25, b"[" * 2000, b"\\", b'"', b"\n", b"<", b"null"]


def mutated(data, random):
    for _ in range(random.randint(1, 3)):
        at, other = random.randint(0, len(data)), random.randint(0, len(data))
        piece = random.choice([random.randbytes(1), random.choice(AWKWARD), data[other:][:30], b""])
        data = data[:at] + piece + data[at + random.choice([0, len(piece), 1, 9, 9999]) :]
    return data


@pytest.mark.parametrize("name", PARSERS)
def test_damaged_input_is_read_or_refused(name, tmp_path):
    (parse, seeds), random = PARSERS[name], Random(0)
    seeds = list(seeds(tmp_path))
    (work := tmp_path / "work").mkdir()
    for _ in range(1000):
        parse(mutated(random.choice(seeds), random), work)
