"""Where the pages of a buffer that is only looked at come from, or go."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from replay_tf.core import paths
from replay_tf.core.frames.disk.file_pages import FilePages, VisitedPages
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.frames.saved_pages import files_named
from replay_tf.core.snapshots.saving import Manifest


def allocator_to_read(
    source: str, directory: Path | None, manifest: Manifest, all_bytes: int
) -> PageAllocator:
    """For the snapshot at `source`, or one of its shards. The user may name its `directory`."""
    store = manifest["store"]
    if names := files_named(store):
        saved_in = Path(store["directory"])
        folders = [directory, directory / saved_in.name] if directory else _near(source, saved_in)
        found = (folder for folder in folders if any(os.path.exists(folder / at) for at in names))
        return VisitedPages(str(next(found, directory or saved_in)))
    if all_bytes < _most_in_memory():
        return PageAllocator()
    allocator = FilePages(scratch := tempfile.mkdtemp(prefix="replay_tf-"), keep_saves=1)
    weakref.finalize(allocator, shutil.rmtree, scratch, ignore_errors=True)
    return allocator


def _near(source: str, saved_in: Path) -> Iterator[Path]:
    """Where the folder would be, had it been moved or copied along with the checkpoint."""
    if not paths.is_url(source):
        start = Path(paths.resolved(source))
        for above in (start, *start.parents):
            yield above  # The checkpoints may be in the folder itself.
            for count in range(1, len(saved_in.parts)):
                yield above.joinpath(*saved_in.parts[-count:])


def _most_in_memory() -> float:
    if os.name != "posix":
        return float("inf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
