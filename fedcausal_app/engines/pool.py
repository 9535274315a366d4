"""Do many runs on workers that start once. Each run is inline within its worker."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import joblib

from fedcausal_app._flower.environment import (
    child_environment,
    quieten_ray,
    scratch_folder,
    using_environment,
)
from fedcausal_app.common.hardware import choose_device
from fedcausal_app.datasets.listing.snapshot import Snapshot
from fedcausal_app.engines import check_ray
from fedcausal_app.engines.attempt import attempt
from fedcausal_app.engines.bundle import check_importable
from fedcausal_app.engines.resources import divide, visible_gpus
from fedcausal_app.errors import InputError, RunError, one_line
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import LOCAL_ENGINES
from fedcausal_app.stored.run_folder import record_failure


class Pool(ExitStack):
    """The workers of a comparison. As a context manager, it shuts down the Ray that it starts.

    `runs` are all of the comparison's runs, finished or not. A resumed comparison then gives each
    run as many threads as before, and so the same weights. `jobs` limits the runs at once.
    """

    def __init__(self, runs: Sequence[Settings], jobs: int | None) -> None:
        super().__init__()
        first = runs[0]
        if first.engine not in LOCAL_ENGINES or first.cluster:
            raise InputError(
                "A comparison runs on this machine. Set 'engine' to 'ray' or 'inline'."
            )
        self._is_inline = first.engine == "inline"
        if not self._is_inline:
            check_ray()
            for run in runs:
                check_importable(run.algorithm)
        self._gpus = visible_gpus(choose_device(first.device))
        most = 1 if self._is_inline else min(len(runs), jobs or len(runs))
        self.resources = divide(most, joblib.cpu_count(), len(self._gpus), first.threads)

    def each(
        self, runs: Sequence[Settings], snapshot_of: Callable[[Settings], Snapshot | None]
    ) -> Iterator[Settings]:
        """Do the runs, and yield each as soon as its folder has a result or an error."""
        threads = self.resources.threads
        if self._is_inline:
            for run in runs:
                attempt(run, threads, snapshot_of(run))
                yield run
            return
        task = self._task
        import ray

        waiting = list(reversed(runs))
        running: dict[Any, Settings] = {}
        while waiting or running:
            while waiting and len(running) < self.resources.workers:  # so they start in order
                run = waiting.pop()
                device = run.device.partition(":")[0]  # Ray shows a worker its GPU as the first
                placed = run.model_copy(update={"device": device})
                running[task.remote(placed, threads, snapshot_of(run))] = run
            (ended,), _ = ray.wait(list(running))
            run = running.pop(ended)
            try:
                ray.get(ended)
            except ray.exceptions.RayError as error:
                record_failure(Path(run.out), RunError("Its process died.", one_line(error)))
            yield run

    @cached_property
    def _task(self) -> Any:
        """`attempt` as a Ray task. Ray starts only here, as a finished comparison needs none."""
        environment = child_environment(self.enter_context(scratch_folder()), self._gpus)
        self.enter_context(using_environment(environment))
        quieten_ray()
        import ray

        if not ray.is_initialized():
            if threading.current_thread() is threading.main_thread():  # Ray sets its own handler
                self.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            self.callback(ray.shutdown)
            quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "error"}
            ray.init("local", num_cpus=self.resources.workers, **quiet)  # type: ignore[arg-type]
        # Without `max_calls`, Ray would start a new process for each task that has a GPU.
        return ray.remote(num_gpus=self.resources.gpu_share, max_calls=0, max_retries=0)(attempt)
