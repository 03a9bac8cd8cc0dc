"""Recognises the pointers that Git LFS leaves in place of files that were not downloaded."""

from replay_tf.core import paths
from replay_tf.formats.errors import dataset_error, require_file

_POINTER_START = b"version https://git-lfs.github.com/spec/"


def require_downloaded(file: str, episode: int | None = None) -> None:
    """Raises `DatasetError` if the file is missing, or is only a pointer to the real one."""
    require_file(file, episode)
    if paths.read_bytes(file, len(_POINTER_START)) == _POINTER_START:
        cause = "the file is only a Git LFS pointer, which `git lfs pull` replaces with the data"
        raise dataset_error(file, cause, episode)
