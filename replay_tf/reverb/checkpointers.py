"""Where `Client.checkpoint` saves a server, and where a new server resumes from."""

from __future__ import annotations

import functools
import tempfile

from replay_tf.core import paths
from replay_tf.core.errors import SnapshotError
from replay_tf.core.snapshots import files
from replay_tf.core.snapshots.stream import Snapshot
from replay_tf.core.tables.store import ItemStore
from replay_tf.core.threads.locks import new_lock
from replay_tf.reverb._unsupported import UnsupportedError, lacks

_FILE_NAME = "server.replay"


class CheckpointerBase:
    """The type of the two checkpointers. Unlike in Reverb, a subclass of your own cannot save."""

    def __init__(self) -> None:
        self._lock = new_lock()

    def _resume(self, store: ItemStore) -> None:
        """Fills a new store from the latest checkpoint, if there is one."""

    def _save(self, store: ItemStore) -> str:
        with self._lock:  # Without it, an older snapshot could replace a newer one.
            path = paths.join(self._folder(), _FILE_NAME)
            files.write(Snapshot(*store.get_state()), path, progress=False)
        return path

    def _folder(self) -> str:
        raise NotImplementedError


class DefaultCheckpointer(CheckpointerBase):
    """Keeps a server's latest checkpoint in a folder, as the one file `server.replay`.

    A new `Server` resumes from that file. Unlike in Reverb, the new server's table settings hold,
    not the saved ones. Reverb's own checkpoints cannot be read.

    Args:
        path: The folder, which is made at the first save.
        group: It must be empty. Set the folder's own permissions instead.
        fallback_checkpoint_path: A file that `Client.checkpoint` returned, to resume from while
            the folder has no checkpoint.

    Raises:
        ReverbError: A `group` is given.
    """

    def __init__(
        self,
        path: paths.PathLike,
        group: str = "",
        fallback_checkpoint_path: paths.PathLike | None = None,
    ) -> None:
        if group:
            raise UnsupportedError(lacks("a checkpointer's group", "the folder's own permissions"))
        super().__init__()
        self.path = path
        self.fallback_checkpoint_path = fallback_checkpoint_path
        self._absolute_path = paths.resolved(paths.locate(path))

    def _resume(self, store: ItemStore) -> None:
        folder = self._folder()
        if paths.is_file(folder):
            raise NotADirectoryError(f"a checkpointer needs a folder, but {folder} is a file")
        latest = paths.join(folder, _FILE_NAME)
        has_own = paths.exists(latest)
        others = paths.names_in(folder) if not has_own and paths.is_folder(folder) else []
        if any(paths.exists(paths.join(folder, name, "DONE")) for name in others):
            raise SnapshotError(
                f"{folder} holds a checkpoint by Reverb itself, which replay_tf cannot read; "
                "choose another folder to start with empty tables"
            )
        file = latest if has_own else self.fallback_checkpoint_path
        if file:
            restore = files.read(file, store.read_state, progress=False)
            restore()

    def _folder(self) -> str:
        return self._absolute_path


class TempDirCheckpointer(CheckpointerBase):
    """Saves checkpoints in a new temporary folder, which is made when it is first needed."""

    @functools.cached_property
    def path(self) -> str:
        """Returns the folder, which nothing deletes."""
        return paths.locate(tempfile.mkdtemp(prefix="replay_tf-"))

    def _folder(self) -> str:
        return self.path


def default_checkpointer() -> CheckpointerBase:
    """Makes the checkpointer that a `Server` uses if it is given none.

    Returns:
        A new `TempDirCheckpointer`.
    """
    return TempDirCheckpointer()
