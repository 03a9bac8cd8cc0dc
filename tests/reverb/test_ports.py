"""How a port names a server among one user's processes."""

import gc
import os
import pickle
import random
import signal
import socket
import stat
import threading
import time

import psutil
import pytest

from replay_tf import ClosedError, InvalidArgumentError, reverb
from replay_tf.reverb import _lookup, _ports
from tests.reverb.parts import Fork, dataset, serve, served, size, table, write

pytestmark = pytest.mark.usefixtures("own_folder")


@pytest.mark.parametrize("address", ["learner.example:8000", "10.1.2.3:8000", "localhost", 8000])
@pytest.mark.parametrize(
    "use",
    [
        reverb.Client,
        reverb.TFClient,
        lambda address: reverb.TrajectoryDataset(address, "t", "int64", [], 1),
        lambda address: reverb.TrajectoryDataset.from_table_signature(address, "t", 1),
    ],
)
def test_another_host_is_refused_with_a_pointer_to_ray(use, address):
    with pytest.raises(InvalidArgumentError, match="only this machine.*RayReplayBuffer"):
        use(address)


def test_a_server_has_a_private_socket_and_no_network_port(fork, own_folder):
    port = (server := fork(serve, 8123)).told()
    for host in ("localhost", "127.0.0.1", "[::1]", socket.gethostname()):
        assert size(reverb.Client(f"{host}:{port}")) == 0
    inherited = {one.laddr for one in psutil.Process().net_connections("inet")}
    theirs = psutil.Process(server.process.pid)
    assert {one.laddr for one in theirs.net_connections("inet")} <= inherited
    assert str(own_folder / "8123.socket") in {one.laddr for one in theirs.net_connections("unix")}
    assert stat.S_IMODE(own_folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("fault", ["is a link", "is a file", "another user", "open to other"])
def test_a_folder_that_is_not_private_is_refused(fault, own_folder, tmp_path, monkeypatch):
    if fault == "is a link":
        own_folder.symlink_to(tmp_path)
    elif fault == "is a file":
        own_folder.touch(0o600)
    elif fault == "another user":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        _ports._folder().mkdir(0o700)
    else:
        own_folder.mkdir()
        own_folder.chmod(0o750)
    for use in (served, reverb.Client("localhost:8123").server_info):
        with pytest.raises(reverb.ReverbError, match=f"{_ports._folder()} .*{fault}"):
            use()
    assert not list(_ports.PARENT_FOLDER.glob("*/*"))


def test_a_port_and_a_table_have_one_server_at_a_time(fork):
    early, own = reverb.Client("127.0.0.1:8123"), table()
    server = reverb.Server([own], port=8123)
    write(pickle.loads(pickle.dumps(early)), [0])
    assert size(early) == own.info.current_size == 1

    def start_another(tell):
        server.stop()  # It is only this process's copy.
        with pytest.raises(ValueError, match="already has port 8123, in another process"):
            served(port=8123)
        assert size(early) == 1

    with pytest.raises(ValueError, match="already has port 8123, in this process"):
        served(port=8123)
    for _ in range(2):
        fork(start_another).join()
    with pytest.raises(ValueError, match="belongs to a running server"):
        reverb.Server([own])
    assert own.replace(max_size=7).info.max_size == 7
    server.stop()
    with pytest.raises(ClosedError, match="stopped"):
        size(early)
    server = reverb.Server([own], port=8123)
    assert size(early) == 0
    server.stop()
    assert fork(serve, 8123).told() == 8123 and size(early) == 0


def test_a_killed_server_s_child_keeps_neither_its_port_nor_its_clients(fork):
    def serve_and_fork(tell):
        server, client = served(port=8123)
        tell("started")
        list(client.sample("t"))  # By now the test has connected.
        tell(Fork(lambda tell: (tell(os.getpid()), time.sleep(120))).told())
        server.wait()

    (first := fork(serve_and_fork)).told()
    write(client := reverb.Client("localhost:8123"), [0]).flush()
    orphan = first.told()
    try:
        first.process.kill()
        os.waitid(os.P_PID, first.process.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(ClosedError, match="stopped or died"):
            size(client)
        assert fork(serve, 8123).told() == 8123 and size(client) == 0
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_nothing_is_left_behind(fork, own_folder):
    def serve_to_the_end(tell):
        serve_to_the_end.server = served(port=8123)

    (killed := fork(serve)).told()
    killed.kill()
    assert len(list(own_folder.iterdir())) == 2
    threads = set(threading.enumerate())
    stopped, _ = served()
    stopped.stop()
    served(port=8124)
    gc.collect()
    fork(serve_to_the_end).join()
    assert not list(own_folder.iterdir())
    for thread in set(threading.enumerate()) - threads:
        thread.join(60)
        assert not thread.is_alive()


def test_automatic_ports_differ_and_a_stale_one_finds_no_server(fork, monkeypatch):
    random.seed(0)
    servers = [fork(serve) for _ in range(2)]
    ports = [server.told() for server in servers]
    servers[0].kill()
    ports.append(fork(serve).told())
    assert len(set(ports)) == 3 and 65535 < min(ports) <= max(ports) < 2**31
    with pytest.raises(ClosedError, match="stopped or died"):
        size(reverb.Client(f"localhost:{ports[0]}"))
    monkeypatch.setattr(_ports, "automatic_port", iter([*ports[1:], 70_000]).__next__)
    assert served()[0].port == 70_000


def test_a_client_waits_for_its_server_to_start(fork):
    def serve_late(tell):
        time.sleep(0.3)
        server, client = served(port=8123)
        write(client, [5])
        server.wait()

    fork(serve_late)
    assert next(iter(dataset(reverb.Client("localhost:8123")))).data["t"] == 5


def test_the_wait_for_a_server_ends(monkeypatch):
    client = reverb.Client("localhost:8123")
    assert _lookup.START_SECONDS == 60
    with pytest.raises(reverb.DeadlineExceededError, match="within 0.02 s: no process"):
        client.server_info(timeout=0.02)
    with pytest.raises(reverb.DeadlineExceededError, match="within 0.03 s"):
        reverb.TrajectoryDataset.from_table_signature(
            "localhost:8123", "t", 1, get_signature_timeout_secs=0.03
        )
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.15, os.kill, (os.getpid(), signal.SIGINT)).start()
        client.reset("t")
    monkeypatch.setattr(_lookup, "START_SECONDS", 0.01)
    with pytest.raises(reverb.DeadlineExceededError, match="localhost:8123 within 0.01 s"):
        client.trajectory_writer(1)


@pytest.mark.parametrize("lacking", ["Unix sockets", "a folder to write to"])
def test_one_process_needs_no_socket(lacking, monkeypatch, own_folder, caplog):
    if lacking == "Unix sockets":
        monkeypatch.setattr(_ports, "HAS_SOCKETS", False)
    else:
        monkeypatch.setattr(_ports, "PARENT_FOLDER", own_folder / "missing")
    before = set(psutil.Process().net_connections("all"))
    server, client = served(port=8123)
    write(client, [0])
    assert size(client) == 1 and set(psutil.Process().net_connections("all")) <= before
    assert ("Only this process" in caplog.text) == (lacking != "Unix sockets")
    with pytest.raises(ValueError, match="already has port"):
        served(port=8123)
    advice = "ActorHub" if lacking == "Unix sockets" else "no process"
    with pytest.raises(reverb.DeadlineExceededError, match=advice):
        reverb.Client("localhost:8124").server_info(timeout=0.01)
