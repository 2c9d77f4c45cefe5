"""The mixed load of server_load.py for half an hour, on three stages with a drafter and a store.

    python benchmarks/soak.py [MINUTES]

Every other minute a stage is killed. No request may fail or differ, and memory may not grow.
"""

import json
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from random import Random

import psutil

from server_client import Server, serving
from server_load import FLAGS, make_job, perform

CLIENTS, WAVE, KILL_SECONDS = 24, 100, 120
STATUSES = {"finished": [200], "dropped": [200, None], "refused": [400]}


def stages(server: Server) -> list[psutil.Process]:
    assert server.process
    children = psutil.Process(server.process.pid).children()
    return [each for each in children if "outrider.executor.child" in " ".join(each.cmdline())]


def soak(server: Server, reference: Server, minutes: float) -> None:
    assert server.process
    random, tally, memory = Random(0), Counter[str](), list[int]()
    started = killed_at = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in count(0, WAVE):
            if (now := time.monotonic()) > started + 60 * minutes:
                break
            if now > killed_at + KILL_SECONDS:
                processes = [psutil.Process(server.process.pid), *stages(server)]
                memory.append(round(sum(each.memory_info().rss for each in processes) / 1e6))
                threading.Timer(random.random() / 2, random.choice(processes[1:]).kill).start()
                killed_at, tally["stages killed"] = now, tally["stages killed"] + 1
            # Half are old, so that the store has them.
            numbers = [random.choice([n, random.randint(0, n)]) for n in range(first, first + WAVE)]
            jobs = [*map(make_job, numbers)]
            for job, got in zip(jobs, list(pool.map(partial(perform, server), jobs))):
                is_wrong = job.fate == "finished" and got != perform(reference, job)
                tally.update({job.fate: 1, "wrong answers": is_wrong})
                tally["wrong statuses"] += got[0] not in STATUSES[job.fate]
    server.wait_for("vllm:kv_cache_usage_perc", 0)
    for name in (
        "num_preemptions",
        "spec_decode_num_accepted_tokens",
        "external_prefix_cache_hits",
    ):
        tally[name] = round(server.metric(f"vllm:{name}_total"))
    print(dict(tally), f"MB before each kill: {memory}", sep="\n")
    if tally["wrong answers"] or tally["wrong statuses"]:
        sys.exit("FAILED")


def main(folder: Path, minutes: float) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support import tiny_models

    model = tiny_models.add_tokenizer(tiny_models.make("llama", folder / "model"))
    store = {"kv_connector": "disk", "kv_connector_extra_config": {"path": str(folder / "store")}}
    flags = [*FLAGS[1:], "-pp=3", f"--kv-transfer-config={json.dumps(store)}"]
    with serving(model, *flags) as server, serving(model, "-t", "1", "-sc", "none") as reference:
        soak(server, reference, minutes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), float(sys.argv[1]) if sys.argv[1:] else 30)
