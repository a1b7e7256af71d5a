"""The `moe-runner` program: registers the commands, and turns errors into exit codes."""

import gc
import io
import pkgutil
import sys
from importlib import import_module

import typer

from moe_common.errors import InputError
from moe_runner.cli import commands
from moe_runner.console import print_note

# The operating system reports a wrong path argument with these.
PATH_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)

app = typer.Typer(
    help="Replay MoE routing traces on Huawei Ascend AI cores. Times named *_us are modelled, not measured.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in pkgutil.iter_modules(commands.__path__):
    app.command(module.name.replace("_", "-"))(
        import_module(f"{commands.__name__}.{module.name}").run_command
    )


def main(args: list[str] | None = None) -> None:
    """Exit with 0 on success, 2 on invalid input and 1 on a failed check or run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack the characters of a label
    try:
        app(args, prog_name="moe-runner")
    except (InputError, *PATH_ERRORS) as error:
        print_note(f"error: {error}")
        sys.exit(2)
    except (RuntimeError, OSError, MemoryError) as error:
        print_note(f"error: {str(error) or type(error).__name__}")
        sys.exit(1)


def run_program() -> None:
    """Run `main` with a high GC threshold, then freeze the heap to skip the collection at exit."""
    gc.set_threshold(200_000)
    try:
        main()
    finally:
        gc.freeze()
