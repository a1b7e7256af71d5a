"""Terminal output: results on stdout; notes, progress and errors on stderr."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

PROGRESS_LOG_INTERVAL_S = 60
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_control_characters(text: str) -> str:
    """Write control characters as escapes, so that a name from a user's file cannot control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match.group())[1:-1], text)


def create_stdout_console() -> Console:
    """A console that prints strings without markup; style with `rich.text.Text`."""
    return Console(markup=False, emoji=False, highlight=False)


def print_note(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr)


@contextmanager
def report_abrupt_exit(message: str) -> Iterator[None]:
    """Have a child process print `message` on stderr if this one ends in the block without unwinding."""
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r line || printf "%s\\n" "$MESSAGE" >&2'],
        env={"MESSAGE": escape_control_characters(message)},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


@contextmanager
def show_progress(label: str, total: float, unit: str | None = None) -> Iterator[Callable[[float], None]]:
    """Show the amount done, the rate and the time left on stderr; yields the function that advances it.

    A terminal gets a bar. A log gets a line every `PROGRESS_LOG_INTERVAL_S`.
    """
    console = Console(stderr=True)
    columns = TextColumn(label), BarColumn(bar_width=16), TextColumn("{task.description}")
    start_time = last_log_time = time.monotonic()
    done = 0.0
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(describe_progress(0, total, unit, 0), total=total)

        def advance_progress(amount: float) -> None:
            nonlocal done, last_log_time
            done += amount
            now = time.monotonic()
            status = describe_progress(done, total, unit, now - start_time)
            bar.update(task, completed=done, description=status)
            if not console.is_terminal and now - last_log_time >= PROGRESS_LOG_INTERVAL_S:
                print_note(f"{label}: {status}")
                last_log_time = now

        yield advance_progress


def describe_progress(done: float, total: float, unit: str | None, elapsed_s: float) -> str:
    """Without a `unit`, the amount is a percentage and has no rate."""
    status = f"{done:,.0f} of {total:,.0f} {unit}" if unit else f"{done / (total or 1):.0%}"
    if done <= 0 or elapsed_s <= 0:
        return status
    rate = done / elapsed_s
    if unit:
        status += f", {rate:,.0f}/s" if rate >= 100 else f", {rate:.3g}/s"
    return f"{status}, {timedelta(seconds=round((total - done) / rate))} left"
