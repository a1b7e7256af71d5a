"""Environment variables that last for one block."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set `variables`; None unsets one. Afterwards all changes are undone, including those that Ray made."""
    original_variables = dict(os.environ)
    try:
        _update_environment(variables)
        yield
    finally:
        _update_environment(dict.fromkeys(os.environ) | original_variables)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
