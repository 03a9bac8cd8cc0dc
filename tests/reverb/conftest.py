import tempfile
from pathlib import Path

import pytest

from replay_tf.reverb import _ports
from replay_tf.reverb._lookup import services
from tests.reverb.parts import Fork


@pytest.fixture
def own_folder(monkeypatch):
    """Gives the test and its forks a folder of sockets to themselves, where any port is free."""
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        monkeypatch.setattr(_ports, "PARENT_FOLDER", Path(parent))
        yield _ports._folder()
        for service in list(services._local.values()):
            if service.port <= _ports.LAST_NAMED_PORT:
                service.close()


@pytest.fixture
def fork():
    """Starts `Fork`s, and kills them when the test ends."""
    started = []

    def start(function, *arguments):
        started.append(Fork(function, *arguments))
        return started[-1]

    yield start
    for one in started:
        one.kill()


@pytest.fixture
def through_sockets(monkeypatch):
    """Has this process's clients reach its servers as those of another process do."""
    started, start = [], services.start

    def start_and_keep(*arguments):
        started.append(start(*arguments))
        return started[-1]

    monkeypatch.setattr(services, "start", start_and_keep)
    monkeypatch.setattr(services, "local", lambda port: None)
    yield
    for service in started:
        service.close()


@pytest.fixture(params=["in one process", "through sockets"])
def both_ways(request):
    if request.param == "through sockets":
        request.getfixturevalue("through_sockets")
