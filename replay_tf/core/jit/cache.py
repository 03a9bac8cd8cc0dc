"""Numba's cache of compiled code, made so that damaged files or a full disk cost only time."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core.caching import FunctionCache

_PACKAGE_FOLDER = Path(__file__).parents[2]
# `from package import a, b`, in parentheses or not, or `import package`, at the start of a line.
_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def fingerprint(file: Path) -> str:
    """Hashes a source file, with all that it imports, directly or not, of ours or of its folder.

    Numba drops a cached kernel only when the kernel's own file changes, though it compiles the
    functions and constants of other files into it. So this goes into a kernel's cached name.
    """
    files = [file] if file.is_file() else []  # Code that was typed at a prompt is not cached.
    for importer in files:  # The list grows meanwhile.
        files += [other for other in _imported_files(importer) if other not in files]
    return xxhash.xxh32_hexdigest(b"".join(map(Path.read_bytes, files)))


@functools.cache
def _imported_files(file: Path) -> list[Path]:
    """Lists the modules that a file has imported from replay_tf, or from its own folder."""
    names = set()
    for package, listed in _IMPORT.findall(file.read_text("utf-8", errors="replace")):
        prefix = f"{package}." if package else ""
        names |= {package, *(prefix + name for name in re.findall(r"[\w.]+", listed))}
    paths = [Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in sorted(names)]
    return [
        path
        for path in paths
        if path.is_file() and (path.parent == file.parent or path.is_relative_to(_PACKAGE_FOLDER))
    ]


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
