"""Numba's cache of compiled code, made so that damaged files or a full disk cost only time."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import xxhash
from numba.core.caching import FunctionCache


class KernelCache(FunctionCache):
    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Reading a damaged file can raise anything.
            return None  # Numba compiles the kernel, and saves it over that file.

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):
            try:
                super().save_overload(signature, compiled)
            except OSError:
                raise
            except Exception:  # Saving reads the index first, and that is damaged.
                self.flush()
                super().save_overload(signature, compiled)


class _CheckedFiles:
    """Seals each entry, since running damaged machine code, or another entry's, would crash.

    The index names another entry's file if the disk filled between the writing of the two.
    """

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: Any) -> Any:
        seal, entry = self._files.load(key) or (None, None)
        return entry if entry and seal == _seal(key, entry) else None

    def save(self, key: Any, entry: tuple) -> None:
        self._files.save(key, (_seal(key, entry), entry))

    def flush(self) -> None:
        self._files.flush()


def _seal(key: Any, entry: tuple) -> int:
    machine_code = entry[0]
    return xxhash.xxh3_64_intdigest(repr((numba.__version__, key, machine_code)).encode())
