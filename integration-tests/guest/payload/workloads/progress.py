"""The log that tests and the benchmark follow a workload by. load/src/progress.rs reads it."""

import time
from collections.abc import Callable


def repeat(step: Callable[[], float], logs: bool = True) -> None:
    """Runs `step` for ever. It returns the seconds that it spent on the accelerator.

    Lines are of one width, so the file's size counts the steps too.
    """
    with open("/run/load/progress" if logs else "/dev/null", "ab", buffering=0) as log:
        while True:
            began = time.monotonic_ns()
            accelerated = step()
            ended = time.monotonic_ns()
            log.write(b"%018d %012d %012d 1\n" % (ended, ended - began, accelerated * 1e9))
