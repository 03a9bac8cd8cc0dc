"""What a port stands for: a Unix socket and a lock file, in a folder that only this user can enter.

A server holds the lock for as long as it runs. The system frees it when the process ends, however
that happens, and does not pass it on to a forked child.
"""

import contextlib
import os
import re
import secrets
import socket
import stat
from pathlib import Path

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.reverb.errors import ReverbError

LAST_NAMED_PORT = 65535  # Automatic ports are above it, so no program asks for one.
HAS_SOCKETS = os.name == "posix"
# It is not the temporary folder of the environment, on which two processes may disagree.
PARENT_FOLDER = Path("/tmp")

_AUTOMATIC_PORTS = range(LAST_NAMED_PORT + 1, 1 << 31)
_ADDRESS = re.compile(r"(.*):(\d{1,10})")
_LOOPBACK = "localhost", "127.0.0.1", "0.0.0.0", "[::]", "[::1]"
# The ports that this process has locked. It must not open their lock files again, since closing a
# file gives up the process's lock on it.
_claimed: set[int] = set()


def port_of(address: str) -> int:
    """Returns the port of an address on this machine. Any other address is refused."""
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    if match is None or match[1].lower() not in (*_LOOPBACK, socket.gethostname().lower()):
        raise InvalidArgumentError(
            f"replay_tf.reverb reaches only this machine, as 'localhost:PORT', and not {address!r},"
            " so use replay_tf.RayReplayBuffer for other machines"
        )
    return int(match[2])


def automatic_port() -> int:
    """Returns a port at random, so that the address of a server that is gone finds no other."""
    return secrets.choice(_AUTOMATIC_PORTS)


def socket_path(port: int) -> str:
    """Returns where a port's server listens, or raises `FileNotFoundError` if none ever has."""
    return str(_checked_folder() / f"{port}.socket")


class Claim:
    """This process's hold on a port. Only one thread at a time may make or release one.

    Raises:
        BlockingIOError: A running server has the port.
        ReverbError: The user's folder is not private.
        OSError: The folder cannot be written to.
    """

    def __init__(self, port: int) -> None:
        if port in _claimed:
            raise BlockingIOError
        with contextlib.suppress(FileExistsError):
            _folder().mkdir(0o700)
        self._port = port
        self.socket_path = Path(socket_path(port))
        self._lock_path = self.socket_path.with_suffix(".lock")
        self._descriptor = _locked(self._lock_path)
        _claimed.add(port)
        self.socket_path.unlink(missing_ok=True)  # A server that was killed has left it.

    def release(self) -> None:
        """Frees the port, and removes its files."""
        self.socket_path.unlink(missing_ok=True)
        self._lock_path.unlink(missing_ok=True)
        self.forget()

    def forget(self) -> None:
        """Lets go of the files without removing them, as a forked child must."""
        os.close(self._descriptor)
        _claimed.discard(self._port)


def remove_leftovers() -> None:
    """Removes the files of killed servers with automatic ports, which nobody would claim again."""
    for path in _checked_folder().glob("*.lock"):
        if path.stem.isdecimal() and int(path.stem) > LAST_NAMED_PORT:
            with contextlib.suppress(BlockingIOError):
                Claim(int(path.stem)).release()


def _locked(path: Path) -> int:
    """Opens and locks a file, or raises `BlockingIOError` if another process has the lock."""
    import fcntl

    while True:
        with contextlib.ExitStack() as closing:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            closing.callback(os.close, descriptor)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_nlink:  # Otherwise its last owner has just removed it.
                closing.pop_all()
                return descriptor


def _folder() -> Path:
    return PARENT_FOLDER / f"replay_tf-reverb-{os.geteuid()}"


def _checked_folder() -> Path:
    """Returns the user's folder, unless somebody else could listen in it or connect to it."""
    folder = _folder()
    status = folder.lstat()
    if stat.S_ISLNK(status.st_mode):
        fault = "is a link"
    elif not stat.S_ISDIR(status.st_mode):
        fault = "is a file"
    elif status.st_uid != os.geteuid():
        fault = "belongs to another user"
    elif stat.S_IMODE(status.st_mode) & 0o077:
        fault = "is open to other users"
    else:
        return folder
    raise ReverbError(
        f"replay_tf.reverb needs {folder} to be a folder that only you can enter, but it {fault}; "
        "have it removed, and the next server makes it anew"
    )
