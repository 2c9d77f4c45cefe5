"""Installs a wheel outside the checkout, and serves a model from it in two stages."""

import json
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path
from urllib.request import urlopen

CONFIG = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2}


def check(wheel, folder):
    venv.create(folder)
    python = folder / "bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel],
        check=True,
    )
    # A path in a .pth file has its own .pth files left alone, and so the editable install too.
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    where = subprocess.check_output(
        [python, "-c", "import outrider; print(outrider.__file__)"], cwd=folder, text=True
    )
    assert where.startswith(str(packages)), where
    flags = ["--load-format=dummy", "--skip-tokenizer-init", "-pp=2", "--port=0"]
    with subprocess.Popen(
        [folder / "bin/outrider", "serve", ".", *flags],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Serving ")).split()[-1]
            assert b"<title>Outrider" in urlopen(url).read()
            reply = json.load(urlopen(f"{url}/v1/completions", b'{"prompt": [1], "max_tokens": 3}'))
            assert reply["usage"]["completion_tokens"] == 3
        finally:
            server.terminate()
    print(f"{wheel.name} installs and serves")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(sys.argv[1]).absolute(), Path(temporary).resolve())
