"""Connects a run to Ray, if its config asks for shards."""

import contextlib
from collections.abc import Iterator

from replay_tf.core.errors import InvalidArgumentError, ReplayError
from replay_tf.training.settings import Actors


@contextlib.contextmanager
def connected(actors: Actors) -> Iterator[None]:
    """Joins a running cluster. It never starts one: how Ray listens is for the user to decide."""
    if not actors.ray_shards:
        yield
        return
    if actors.count < actors.ray_shards:
        raise InvalidArgumentError("actors.count must be at least actors.ray_shards")
    from replay_tf.actors.ray.shards import ray

    try:
        ray.init(actors.ray_address or "auto", logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise ReplayError(
            f"found no Ray cluster; start one with `ray start --head`, or set RAY_ADDRESS ({error})"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()
