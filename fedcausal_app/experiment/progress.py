"""A run's events: shown on a terminal or in a log, or relayed to the process that waits for it."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from fedcausal_app.common.events import (
    EVENTS_VARIABLE,
    Event,
    EventSink,
    append_event,
    duration,
    print_event,
)
from fedcausal_app.common.names import printable
from fedcausal_app.errors import InputError, as_run_error
from fedcausal_app.evaluation.forecast import describe_forecast
from fedcausal_app.evaluation.tables import results_table, table

# Off a terminal. Each further line waits as long again as all before it.
_SECONDS_TO_FIRST_LINE = 10.0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go on unheard. By default Rich ends the process, and with it a run."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def plain_console(stderr: bool = False) -> Console:
    """A console that prints users' text as it is."""
    console = _Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = max(console.width, 160)
    return console


class _ProgressLine:
    """The one line of progress: live on a terminal, and ever more rarely in a log."""

    def __init__(self, console: Console) -> None:
        columns = SpinnerColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
        self.bar = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self._task, self._console = self.bar.add_task("", total=None), console
        self._started, self._due = time.monotonic(), _SECONDS_TO_FIRST_LINE
        self._jobs: dict[str, tuple[int, int]] = {}  # that are under way together: done, total
        self._jobs_started = 0.0, 0  # the time of their first event, and the steps done by then

    def show(self, text: str, done: int = 0, total: int | None = None) -> None:
        self.bar.update(self._task, description=text, completed=done, total=total)
        elapsed = time.monotonic() - self._started
        if total and done < total and elapsed > self._due and not self._console.is_terminal:
            self._console.print(text)
            self._due = 2 * elapsed

    def show_round(self, event: Event) -> None:
        if not event["round"]:  # the start's time says nothing about a round's
            return
        text = f"Round {event['round']}/{event['rounds']}: "
        if event["score"] is not None:
            text += "validation {score_name} {score:.1%} in round {scored_round}, ".format(**event)
        self.show(f"{text}{duration(event['seconds_left'])} left", event["round"], event["rounds"])

    def show_job(self, event: Event) -> None:
        """Sites that work at once share the line."""
        if not self._jobs:
            self._jobs_started = time.monotonic(), event["done"]
        self._jobs[event["text"]] = event["done"], event["total"]
        done, total = map(sum, zip(*self._jobs.values(), strict=True))
        text = f"{printable(event['text'])}: {done:,}/{total:,} {event['unit']}"
        started, first = self._jobs_started
        if done > first:  # one event shows no rate
            left = (time.monotonic() - started) * (total - done) / (done - first)
            self.show(f"{text}, {duration(left)} left", done, total)
        if done == total:
            self._jobs.clear()


@contextmanager
def showing(results: bool = True, stderr: bool = False) -> Iterator[EventSink]:
    """An `EventSink` that prints a command's events, and its `results` if they are wanted."""
    console = plain_console(stderr)
    progress = _ProgressLine(console)

    def show(event: Event) -> None:
        match event["event"]:
            case "status":
                progress.show(event["text"])
            case "round":
                progress.show_round(event)
            case "job":
                progress.show_job(event)
            case "note":
                console.print(printable(event["text"]))
            case "warning":
                console.print(f"Warning: {printable(event['text'])}", style="yellow")
            case "table":
                header, *rows = event["lines"]
                console.print(table(list(map(printable, header)), rows, event["title"]))
            case "finished" if results:
                _print_result(console, event["result"], event["folder"])

    with progress.bar:
        yield show


def _print_result(console: Console, result: Any, folder: str) -> None:
    console.print(results_table(result))
    if forecast := describe_forecast(result):
        console.print(forecast)
    console.print(f"Saved in {printable(folder)}")
    if "alone" not in result:
        run = printable(shlex.quote(folder))
        console.print(f"Next: fedcausal predict {run} IMAGES --out labels.csv")


@contextmanager
def server_reporting(to_log: bool = False) -> Iterator[EventSink]:
    """How the ServerApp reports: to the process that started it, or else to Flower's log.

    With `to_log`, a process on another machine reads the events from that log.
    """
    path = os.environ.get(EVENTS_VARIABLE)
    if not (path or to_log):
        with showing() as show:
            yield show
        return

    relay = partial(append_event, path) if path else print_event
    try:
        yield relay
    except InputError as error:
        relay({"event": "bad-input", "text": str(error)})
        raise
    except Exception as error:
        failure = as_run_error(error)
        relay({"event": "failed", "text": str(failure), "details": failure.details})
        raise
