"""Background threads for tests of concurrent use."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def repeating(*calls: Callable[[], Any]) -> Iterator[None]:
    """Runs each call over and over on a thread of its own. A call's exception ends the block."""
    stop, errors = threading.Event(), []

    def repeat(call: Callable[[], Any]) -> None:
        try:
            while not stop.is_set():
                call()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=repeat, args=(call,), daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
