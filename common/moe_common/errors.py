"""The error for invalid input. `--help` imports this module, so it uses the standard library only."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An argument or file is invalid. The message names the parameter, its value and the fix.

    Commands print it and exit with 2. Any other `ValueError` is a bug, and keeps its traceback.
    """


def check_choice(parameter: str, value: object, choices: Iterable[object], hint: str = "") -> None:
    """Raise `InputError` unless `value` is one of `choices`. `hint` names a further way to fix it."""
    choices = list(choices)
    if value not in choices:
        suffix = f", or {hint}" if hint else ""
        raise InputError(
            f"{parameter} {value!r} is unknown; choose from {', '.join(map(str, choices))}{suffix}"
        )


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prepend `location`, such as a file and line, to each `InputError` raised in the block."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(str(location)):
            raise
        raise InputError(f"{location}: {error}") from None
