import pytest

from replay_tf.reverb._lookup import services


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
