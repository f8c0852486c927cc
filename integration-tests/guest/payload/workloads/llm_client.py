"""Clients of a real vLLM server on this machine, which log each token as load/src/llm.rs does.

Usage: llm_client.py CLIENTS PROMPT_TOKENS

It waits for the server to start, and ends when the server has gone.
"""

import json
import random
import string
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import BinaryIO

ANSWER_TOKENS = 32
PORT = 8000


def await_server() -> None:
    while True:
        try:
            connection = HTTPConnection("127.0.0.1", PORT)
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        except ConnectionError:
            pass
        time.sleep(1)


def ask_for_ever(client: int, mean_prompt: int, log: BinaryIO) -> None:
    chance, connection = random.Random(client), HTTPConnection("127.0.0.1", PORT)
    while True:
        # Each letter is a token, and no two prompts start alike, so vLLM's cache saves no work.
        length = chance.randint(mean_prompt // 2, mean_prompt * 3 // 2)
        prompt = " ".join(chance.choices(string.ascii_lowercase, k=length))
        body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
        since, mark = time.monotonic_ns(), b" 1"
        connection.request(
            "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(f"vLLM refused a request: {response.read()!r}")
        for line in response:
            if line.startswith(b"data: {"):
                ended = time.monotonic_ns()
                log.write(b"%d %d 0 1%s\n" % (ended, ended - since, mark))
                since, mark = ended, b""


def main() -> None:
    clients, mean_prompt = map(int, sys.argv[1:])
    await_server()
    with open("/run/load/progress", "ab", buffering=0) as log, ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda client: ask_for_ever(client, mean_prompt, log), range(clients)))


if __name__ == "__main__":
    main()
