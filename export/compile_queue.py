"""Running compile workers side by side, as far as cores and memory allow."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

import psutil
import torch

from phi_qnn.export.shard_job import ShardJob
from phi_qnn.export.worker import Worker


class Task(NamedTuple):
    shard: int
    work: int
    memory: int


class CompileQueue(ExitStack):
    def __init__(
        self, tasks: list[Task], jobs: int | None, start: Callable[[int], tuple[Worker, ShardJob]]
    ) -> None:
        super().__init__()
        cores, host = len(os.sched_getaffinity(0)), psutil.virtual_memory()
        self._jobs = jobs or cores
        # Torch slows down many times over when it has to share a core.
        busy = 1 if torch.cuda.is_available() else torch.get_num_threads()
        self._early_jobs = min(cores - busy, self._jobs - 1)
        # Half of the machine's memory stays with the user's other programs.
        self._room = float("inf") if jobs else min(host.available, host.total / 2)
        # The largest first, so that no core idles through one at the end.
        self._waiting = sorted(tasks, key=lambda task: -task.memory)
        self._running: dict[Future[None], Task] = {}
        self._start = start
        self._threads = self.enter_context(ThreadPoolExecutor(self._jobs))

    def remaining_work(self) -> int:
        return sum(task.work for task in [*self._waiting, *self._running.values()])

    def start_early(self, whole_shards: int, reserved_memory: int) -> None:
        """Use idle cores for the first `whole_shards` shards, and return at once."""
        self._collect(timeout=0)
        for task in [task for task in self._waiting if task.shard < whole_shards]:
            if self._fits(task, self._early_jobs, reserved_memory):
                self._launch(task)

    def drain(self) -> Iterator[Task]:
        """Run all that is left, and yield each task as it ends."""
        while self._waiting or self._running:
            for task in list(self._waiting):
                if not self._running or self._fits(task, self._jobs):
                    self._launch(task)
            yield from self._collect(timeout=None)

    def _fits(self, task: Task, jobs: int, reserved_memory: int = 0) -> bool:
        memory = reserved_memory + sum(other.memory for other in self._running.values())
        return len(self._running) < jobs and memory + task.memory <= self._room

    def _launch(self, task: Task) -> None:
        self._waiting.remove(task)
        worker, job = self._start(task.shard)
        self.callback(worker.close)  # on the way out, which frees the thread that waits for it
        self._running[self._threads.submit(_compile, worker, job)] = task

    def _collect(self, timeout: float | None) -> list[Task]:
        done = wait(self._running, timeout, FIRST_COMPLETED).done
        for future in done:
            future.result()
        return [self._running.pop(future) for future in done]


def _compile(worker: Worker, job: ShardJob) -> None:
    with worker:
        worker.call("phi_qnn.export.shard_job:ShardJob.run", job).write_beside(job.blob)
