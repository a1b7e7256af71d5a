"""Signal handlers that last for one block."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def override_signal_handlers(
    signal_numbers: Iterable[signal.Signals], handler: Callable[..., None] | int
) -> Iterator[None]:
    """Has no effect outside the main thread, where Python cannot set handlers."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers:
                previous_handler = signal.signal(signal_number, handler) or signal.SIG_DFL
                stack.callback(signal.signal, signal_number, previous_handler)
        yield


@contextmanager
def exit_on_signals() -> Iterator[None]:
    """Make the stop signals that have no handler raise `SystemExit`, so that cleanup code runs."""
    unhandled_signals = [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    with override_signal_handlers(unhandled_signals, lambda number, _: sys.exit(128 + number)):
        yield
