"""A process that keeps its state between calls, and is replaced if one takes too long."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait

import psutil


class Worker:
    def __init__(self):
        self._pool = None

    def run(self, function, *arguments, limit=None):
        """After `limit` seconds it raises TimeoutError, and the process and all that it started have been ended."""
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._process = psutil.Process(self._pool.submit(os.getpid).result())
        outcome = self._pool.submit(function, *arguments)
        if not wait([outcome], limit).done:
            self._kill()
            raise TimeoutError
        return outcome.result()

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None

    def _kill(self):
        """A compiler that was left running would slow all that is timed after it."""
        family = [self._process]
        for each in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.suspend()  # so that it starts no more
                family += each.children()
        for each in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        self.close()
