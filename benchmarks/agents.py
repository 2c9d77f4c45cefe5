"""Real coding agents against the server, with a scripted model: a call, and a second turn.

    npm install --prefix AGENTS @openai/codex @mariozechner/pi-coding-agent
    unshare --map-root-user --net python benchmarks/agents.py AGENTS

The namespace has only loopback. Each agent gets an empty environment and a fresh home folder.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from outrider.engine.chat.formats import TOOL_FORMATS
from outrider.engine.chat.formats.base import Call
from support import tiny_models
from support.scripted import scripted
from support.threaded import threaded_server

QWEN = TOOL_FORMATS["qwen3_coder"][0]
COMMAND = "echo $((6 * 7))x | tee answer.txt"
CODEX = """
model = "tiny"
model_provider = "outrider"

[model_providers.outrider]
name = "Outrider"
base_url = "{url}/v1"
wire_api = "responses"
"""


def reply(prompt: str) -> str:
    if "42x" in prompt:
        return "<think>It worked.</think>The answer is written."
    call = (
        Call("exec_command", {"cmd": COMMAND})
        if "exec_command" in prompt
        else Call("bash", {"command": COMMAND})
    )
    return "<think>I need the shell.</think>One moment.\n" + QWEN.write([call])


def codex(home: Path, url: str) -> list[str]:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX.format(url=url))
    return ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]


def pi(home: Path, url: str) -> list[str]:
    (folder := home / ".pi/agent").mkdir(parents=True)
    provider = {"baseUrl": url, "api": "anthropic-messages", "apiKey": "none"}
    provider["models"] = [{"id": "tiny", "reasoning": True}]
    (folder / "models.json").write_text(json.dumps({"providers": {"outrider": provider}}))
    return ["pi", "--provider", "outrider", "--model", "tiny", "--print"]


def main(agents: Path, scratch: Path) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    model = tiny_models.make(
        "llama", scratch / "model", num_hidden_layers=1, max_position_embeddings=131072
    )
    tiny_models.add_tokenizer(model)
    path = f"{agents}/node_modules/.bin:{Path(shutil.which('node') or '').parent}:/usr/bin:/bin"
    settings = {"tool_call_parser": "qwen3_coder", "reasoning_parser": "qwen3"}
    with threaded_server(model, **settings) as server:
        for agent in (codex, pi):
            (home := scratch / agent.__name__).mkdir()
            command = [*agent(home, server.url), "Write six times seven to answer.txt"]
            with scripted(server.steps.engine, reply) as prompts:
                done = subprocess.run(
                    command,
                    cwd=home,
                    env={"HOME": str(home), "PATH": path},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=120,
                    check=False,
                )
            assert "The answer is written." in done.stdout, done.stderr
            assert (home / "answer.txt").read_text() == "42x\n"
            shares = prompts[1].startswith(prompts[0])
            print(f"{agent.__name__}: {len(prompts)} turns; they share a prefix: {shares}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).absolute(), Path(temporary))
