"""Numba's cache of compiled code, made safe from stale code, damaged files and a full disk."""

import contextlib
import functools
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

import numba
import xxhash
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler import CompileResult
from numba.core.typing import Signature

_PACKAGE_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_STARTED = time.time()
# It finds `from package import a, b`, in parentheses or not, and `import package`, at the start of
# a line. To parse every file with `ast` would slow the start of each process.
_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


@functools.cache
def fingerprint(file: Path) -> str:
    """Hashes a source file and all that it imports, directly or not.

    Numba drops a cached kernel only when the kernel's own file changes, though it compiles the
    functions and constants of other files into it. So this hash is part of a kernel's cache key.

    It follows the unindented imports of modules that are in replay_tf or in the importer's own
    folder. A relative import stands for all of that folder.
    """
    files = [file] if file.is_file() else []  # Code that was typed at a prompt has no file.
    seen = set(files)
    for importer in files:  # The list grows meanwhile.
        new = [other for other in _read_source(importer).imports if other not in seen]
        seen.update(new)
        files += new
    return xxhash.xxh3_64_hexdigest(b"".join(_read_source(one).digest for one in files))


class _Source(NamedTuple):
    digest: bytes
    imports: list[Path]


@functools.cache
def _read_source(file: Path) -> _Source:
    """Reads a file once, since later edits do not change the code that this process runs."""
    source = file.read_bytes()
    digest = xxhash.xxh3_64_digest(source)
    if _STARTED < file.stat().st_mtime <= time.time():
        # It may have changed since it was imported, so no other process must find this code.
        digest = secrets.token_bytes(8)
    names = set()
    for package, listed in _IMPORT.findall(source.decode(errors="replace")):
        prefix = f"{package}." if package else ""
        names |= {package, *(prefix + name for name in re.findall(r"[\w.]+", listed))}
    paths = [path for path in map(_file_of, sorted(names)) if path]
    if any(name.startswith(".") for name in names):
        paths += sorted(file.parent.glob("*.py"))
    own_folder = os.path.dirname(file)  # Strings compare several times faster than paths.
    imports = [
        path
        for path in paths
        if str(path).startswith(_PACKAGE_FOLDER) or os.path.dirname(path) == own_folder
    ]
    return _Source(digest, imports)


def _file_of(module: str) -> Path | None:
    """Returns the file of a module that has been imported, or None for any other name."""
    name = getattr(sys.modules.get(module), "__file__", None)
    return Path(name) if name and os.path.isfile(name) else None


class KernelCache(FunctionCache):
    """The cache of one function. Whatever goes wrong with its files costs only a compilation.

    `options` is all that the compiled code depends on besides its source and the processor.
    """

    def __init__(self, function: Callable, options: Hashable) -> None:
        super().__init__(function)
        self._cache_file: _ChecksummedFiles = _ChecksummedFiles(self._cache_file)
        self._variant = fingerprint(Path(function.__code__.co_filename)), options

    def _index_key(self, signature: Signature, codegen: object) -> tuple:
        return super()._index_key(signature, codegen), self._variant

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Reading a damaged file can raise anything.
            return None  # Numba compiles the kernel, and saves it over that file.

    def save_overload(self, signature: Signature, compiled: CompileResult) -> None:
        with contextlib.suppress(OSError):
            try:
                super().save_overload(signature, compiled)
            except OSError:
                raise
            except Exception:  # Saving reads the index first, and that is damaged.
                self.flush()
                super().save_overload(signature, compiled)


class _ChecksummedFiles:
    """Numba's cache files, with a checksum of each entry's key and machine code.

    To run damaged code would crash, and so would another entry's. The index names another entry's
    file if the disk filled between the writing of the two.
    """

    def __init__(self, files: IndexDataCacheFile) -> None:
        self._files = files
        self.flush = files.flush

    def load(self, key: tuple) -> tuple | None:
        checksum, entry = self._files.load(key) or (None, None)
        return entry if entry and checksum == _checksum(key, entry) else None

    def save(self, key: tuple, entry: tuple) -> None:
        self._files.save(key, (_checksum(key, entry), entry))


def _checksum(key: tuple, entry: tuple) -> int:
    machine_code = entry[0]
    return xxhash.xxh3_64_intdigest(repr((numba.__version__, key, machine_code)).encode())
