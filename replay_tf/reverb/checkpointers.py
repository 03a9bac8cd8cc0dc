"""Where a server's snapshot is kept."""

import tempfile

from replay_tf.core import paths
from replay_tf.core.errors import SnapshotError
from replay_tf.core.paths import PathLike
from replay_tf.core.snapshots import files
from replay_tf.core.snapshots.stream import Snapshot
from replay_tf.core.tables.store import ItemStore
from replay_tf.core.threads.locks import new_lock
from replay_tf.reverb.errors import unsupported

FILE_NAME = "server.replay"


class CheckpointerBase:
    def __init__(self) -> None:
        self._lock = new_lock()

    def resume(self, store: ItemStore) -> None:
        """From the latest checkpoint, if there is one."""

    def save(self, store: ItemStore) -> str:
        with self._lock:  # Or an older snapshot could replace a newer one.
            path = paths.join(self._folder(), FILE_NAME)
            files.write(Snapshot(*store.get_state()), path, progress=False)
        return path

    def _folder(self) -> str:
        raise NotImplementedError


class DefaultCheckpointer(CheckpointerBase):
    def __init__(
        self, path: PathLike, group: str = "", fallback_checkpoint_path: PathLike | None = None
    ) -> None:
        if group:
            raise unsupported("a checkpointer's group", "the folder's own permissions")
        super().__init__()
        self.path, self.fallback_checkpoint_path = path, fallback_checkpoint_path
        self._location = paths.resolved(paths.locate(path))

    def resume(self, store: ItemStore) -> None:
        folder = self._location
        if paths.is_file(folder):
            raise NotADirectoryError(f"a checkpointer needs a folder, but {folder} is a file")
        if paths.exists(paths.join(folder, FILE_NAME)):
            files.read(paths.join(folder, FILE_NAME), store.read_state, progress=False)()
        elif paths.is_folder(folder) and any(
            paths.exists(paths.join(folder, name, "DONE")) for name in paths.names_in(folder)
        ):
            raise SnapshotError(
                f"{folder} holds a checkpoint by Reverb itself, which replay_tf cannot read; "
                "choose another folder to start with empty tables"
            )
        elif self.fallback_checkpoint_path:
            files.read(self.fallback_checkpoint_path, store.read_state, progress=False)()

    def _folder(self) -> str:
        return self._location


class TempDirCheckpointer(CheckpointerBase):
    """Its folder is made when it is first needed."""

    _location: str | None = None

    @property
    def path(self) -> str:
        return self._folder()

    def _folder(self) -> str:
        self._location = self._location or paths.locate(tempfile.mkdtemp(prefix="replay_tf-"))
        return self._location


def default_checkpointer() -> CheckpointerBase:
    return TempDirCheckpointer()
