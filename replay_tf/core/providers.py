"""What a lower package needs from a higher one, which it may not import.

`replay_tf/__init__.py` says which module provides what. Each is loaded only when it is asked for.
"""

import importlib
from typing import Any

modules: dict[str, str] = {}


def load(service: str) -> Any:
    return importlib.import_module(modules[service])
