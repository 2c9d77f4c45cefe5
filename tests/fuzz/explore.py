"""`explore.py SECONDS [PARSER]` fuzzes under atheris. Failing inputs are kept in build/."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import atheris

sys.path.append(str(Path(__file__).parents[1]))
with atheris.instrument_imports(include=["outrider"]):
    from parsers import PARSERS


def explore(seconds, name, folder):
    parse, seeds = PARSERS[name]
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds(folder)):
        (corpus / str(number)).write_bytes(seed)
    (work := folder / "work").mkdir()
    flags = [f"-max_total_time={seconds}", "-timeout=5", f"-artifact_prefix=build/{name}-"]
    atheris.Setup([name, str(corpus), "-verbosity=0", *flags], partial(parse, folder=work))
    atheris.Fuzz()


if __name__ == "__main__":
    if sys.argv[2:]:
        explore(*sys.argv[1:3], Path(sys.argv[3] if sys.argv[3:] else tempfile.mkdtemp()))
    for name in PARSERS:  # atheris ends its process
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, __file__, sys.argv[1], name, folder], check=True)
