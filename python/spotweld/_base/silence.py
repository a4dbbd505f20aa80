"""Ignores one thread's warnings or log messages. `warnings.catch_warnings` would ignore every thread's."""

import contextlib
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _PatternOfThread(threading.local):
    """Matches nothing, unless a thread sets another `match`. It runs no Python code, so it is read atomically."""

    pattern = "(?!)"
    match: Any = re.compile(pattern).match


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    message = _PatternOfThread()
    message.match = re.compile("").match
    filters: Any = warnings.filters
    entry = ("ignore", message, Warning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        del message.match  # Another thread may have copied the list.
        with contextlib.suppress(ValueError):  # Or emptied it.
            filters.remove(entry)


@contextlib.contextmanager
def without_logs(logger: logging.Logger) -> Iterator[None]:
    thread = threading.get_ident()

    def is_from_another_thread(_record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    logger.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_another_thread)
