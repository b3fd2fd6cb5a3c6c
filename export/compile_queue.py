"""Running compile workers side by side, as far as cores and memory allow."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from phi_qnn.export.shard_job import ShardJob
from phi_qnn.export.worker import Worker

REMEDY = (
    "Run the same command again to go on from the shards that are done; "
    "--jobs 1 or a higher --num-sharding needs less memory."
)


class Task(NamedTuple):
    shard: int
    work: int
    memory: int


class CompileQueue(ExitStack):
    """A worker that finishes a shard takes the next, in memory that it has already faulted in."""

    def __init__(
        self, tasks: list[Task], jobs: int | None, job_of: Callable[[int], ShardJob], logs: Path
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
        self._running: dict[Future[None], tuple[Task, Worker]] = {}
        self._job_of, self._logs = job_of, logs
        self._threads = self.enter_context(ThreadPoolExecutor(self._jobs))

    def remaining_work(self) -> int:
        return sum(task.work for task in [*self._waiting, *self._running_tasks()])

    def start_early(self, whole_shards: int, reserved_memory: int) -> None:
        """Use idle cores for the first `whole_shards` shards, and return at once."""
        for _, worker in self._collect(timeout=0):
            worker.close()
        for task in [task for task in self._waiting if task.shard < whole_shards]:
            if self._fits(task, self._early_jobs, reserved_memory):
                self._launch(task)

    def drain(self) -> Iterator[Task]:
        """Run all that is left, and yield each task as it ends."""
        while self._waiting or self._running:
            for task in list(self._waiting):
                if not self._running or self._fits(task, self._jobs):
                    self._launch(task)
            for task, worker in self._collect(timeout=None):
                if self._suits_next(task.memory):
                    self._launch(self._waiting[0], worker, task.memory)
                else:
                    worker.close()
                yield task

    def _suits_next(self, held_memory: int) -> bool:
        """Not where the memory that a worker holds would serve two new ones."""
        if not self._waiting or self._waiting[0].memory > held_memory:
            return False
        idle_jobs = self._jobs - len(self._running)
        return min(idle_jobs, len(self._waiting), held_memory // self._waiting[0].memory) < 2

    def _running_tasks(self) -> list[Task]:
        return [task for task, _ in self._running.values()]

    def _fits(self, task: Task, jobs: int, reserved_memory: int = 0) -> bool:
        memory = reserved_memory + sum(other.memory for other in self._running_tasks())
        return len(self._running) < jobs and memory + task.memory <= self._room

    def _launch(self, task: Task, worker: Worker | None = None, held_memory: int = 0) -> None:
        self._waiting.remove(task)
        job = self._job_of(task.shard)
        work = f"Compiling shard {task.shard}", self._logs / f"shard-{task.shard}.log"
        if worker:
            worker.turn_to(*work)
        else:
            worker = Worker(*work, REMEDY)
            self.callback(worker.close)  # on the way out, which frees the thread that waits for it
        held = task._replace(memory=held_memory or task.memory)
        self._running[self._threads.submit(_compile, worker, job)] = held, worker

    def _collect(self, timeout: float | None) -> list[tuple[Task, Worker]]:
        done = wait(self._running, timeout, FIRST_COMPLETED).done
        for future in done:
            future.result()
        return [self._running.pop(future) for future in done]


def _compile(worker: Worker, job: ShardJob) -> None:
    worker.call("phi_qnn.export.shard_job:ShardJob.run", job).write_beside(job.blob)
