"""The log that tests and the benchmark follow a workload by."""

import time
from collections.abc import Callable


def repeat(step: Callable[[], float], logs: bool = True) -> None:
    """Runs `step` for ever. It returns the seconds that it spent on the accelerator.

    Lines are of one width, so the file's size counts the steps too.
    """
    with open("/run/load/progress" if logs else "/dev/null", "ab", buffering=0) as log:
        while True:
            began = time.monotonic()
            accelerated = step()
            log.write(b"%09d %09d\n" % ((time.monotonic() - began) * 1e6, accelerated * 1e6))
