"""A run's events: shown on a terminal or in a log, or relayed to the process that waits for it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from fedcausal_app.common.events import EVENTS_VARIABLE, Event, EventSink, append_event, print_event
from fedcausal_app.common.names import printable
from fedcausal_app.errors import InputError, as_run_error
from fedcausal_app.evaluation.tables import describe_forecast, results_table, table

_SECONDS_BETWEEN_LINES = 5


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


@contextmanager
def showing(results: bool = True, stderr: bool = False) -> Iterator[EventSink]:
    """An `EventSink` that shows a live bar on a terminal, and a line now and then in a log."""
    console = plain_console(stderr)
    columns = SpinnerColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task, last_line = bar.add_task("", total=None), time.monotonic()
    jobs: dict[str, TaskID] = {}

    def log(text: str, is_due: bool = False) -> None:
        nonlocal last_line
        is_due |= time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        if is_due and not console.is_terminal:
            console.print(text)
            last_line = time.monotonic()

    def show_job(name: str, done: int, total: int, unit: str) -> None:
        if name not in jobs:
            jobs[name] = bar.add_task("", total=total)
        text = f"{printable(name)}: {done:,}/{total:,} {unit}"
        bar.update(jobs[name], description=text, completed=done)
        log(text)
        if done == total:
            bar.remove_task(jobs.pop(name))

    def show(event: Event) -> None:
        match event["event"]:
            case "status":
                bar.update(task, description=event["text"])
            case "note":
                console.print(printable(event["text"]))
            case "warning":
                console.print(f"Warning: {printable(event['text'])}", style="yellow")
            case "round":
                text = _describe_round(event)
                bar.update(task, description=text, completed=event["round"], total=event["rounds"])
                log(text, event["round"] <= 2 and event["score"] is not None)
            case "table":
                header, *rows = event["lines"]
                console.print(table(list(map(printable, header)), rows, event["title"]))
            case "job":
                show_job(event["text"], event["done"], event["total"], event["unit"])
            case "finished" if results:
                console.print(results_table(event["result"]))
                if forecast := describe_forecast(event["result"]):
                    console.print(forecast)
                console.print(f"Saved in {printable(event['folder'])}")

    with bar:
        yield show


def _describe_round(event: Event) -> str:
    score = (
        "" if event["score"] is None else "validation {score_name} {score:.1%}, ".format(**event)
    )
    left = timedelta(seconds=round(event["seconds_left"]))
    return f"Round {event['round']}/{event['rounds']}: {score}{left} left"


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
