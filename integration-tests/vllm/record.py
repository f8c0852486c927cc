"""Sends requests to the server of serve.py, and prints what each of its threads spends on them.

Usage: record.py PID PORT

The benchmark's `llm-serving` replays these costs. They are CPU time, so a busy host changes little.
"""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

import numpy
import psutil

# Words in a prompt, tokens in its answer, clients, and requests from each client.
MIXES = [(12, 64, 1, 4), (12, 64, 16, 4), (12, 2, 4, 40), (3000, 4, 4, 12), (3000, 32, 16, 3)]
COUNTERS = {
    "request": "vllm:request_prompt_tokens_count",
    "prompt token": "vllm:prompt_tokens_total",
    "output token": "vllm:generation_tokens_total",
    "step": "vllm:iteration_tokens_total_count",
}
WORDS = Path(__file__).parents[2].joinpath("LICENSE").read_text().split()


def read_counters(url: str) -> list[float]:
    lines = urlopen(f"{url}/metrics").read().decode().splitlines()
    values = {line.split("{")[0]: float(line.split()[-1]) for line in lines if line[:5] == "vllm:"}
    return [values[name] for name in COUNTERS.values()]


def read_threads(pid: int) -> dict[str, float]:
    """Returns each thread's CPU time in microseconds. A main thread's name starts with a plus."""
    times = {}
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        for task in sorted(Path(f"/proc/{process.pid}/task").iterdir()):
            name = "+" * (task.name == str(process.pid)) + (task / "comm").read_text().strip()
            ran_ns = int((task / "schedstat").read_text().split()[0])
            times[f"{name} ({process.pid}/{task.name})"] = ran_ns / 1000
    return times


def complete(url: str, words: int, tokens: int) -> None:
    prompt = " ".join(random.choices(WORDS, k=words))
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    headers = {"Content-Type": "application/json"}
    urlopen(Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)).read()


def main() -> None:
    pid, url = int(sys.argv[1]), f"http://127.0.0.1:{sys.argv[2]}"
    complete(url, 3000, 8)
    counts, spent = [], []
    for words, tokens, clients, rounds in MIXES:
        counters, threads = read_counters(url), read_threads(pid)
        with ThreadPoolExecutor(clients) as pool:
            jobs = [pool.submit(complete, url, words, tokens) for _ in range(clients * rounds)]
            for job in jobs:
                job.result()
        spent.append({name: ran - threads.get(name, 0) for name, ran in read_threads(pid).items()})
        counts.append(numpy.subtract(read_counters(url), counters))
    print(f"{'microseconds for each':40}", *(f"{name:>13}" for name in COUNTERS))
    for thread in spent[-1]:
        times = [mix.get(thread, 0) for mix in spent]
        costs = numpy.linalg.lstsq(numpy.array(counts), times)[0]
        print(f"{thread:40}", *(f"{cost:13.2f}" for cost in costs))


if __name__ == "__main__":
    main()
