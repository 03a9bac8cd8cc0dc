"""What test_cluster.py runs, on a real two-node cluster in a loopback-only network namespace."""

import contextlib
import logging.handlers
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import replay_tf
from replay_tf import (
    Chunk,
    Episode,
    MonteCarlo,
    NStep,
    Prioritized,
    Sequence,
    Step,
    Uniform,
    Window,
)
from replay_tf.cli.main import main
from tests.core.frames.disk.parts import SPEC as NOISE
from tests.core.frames.disk.parts import noise, pages
from tests.helpers import (
    HAS_TF_AGENTS,
    INT,
    ROOT,
    STACK,
    assert_same,
    code_blocks,
    colour_sliding,
    episode,
    filled,
    run_python,
    sliding,
    stack,
    stacked,
    trajectory_spec,
)
from tests.local_ray import local_cluster

SPEC = trajectory_spec(STACK)


def steps(stream, episodes):
    played = [
        one
        for number in range(episodes)
        for one in episode([1, 2, 3], first=100 * stream + 4 * number)
    ]
    return [one._replace(observation=sliding(one.observation)) for one in played]


def twins(sampler, **options):
    """Returns a buffer of two shards and a local one, with the same three uneven streams."""
    import ray

    @ray.remote(num_cpus=0)
    def write(writer, own):
        filled(writer, own).close()

    sharded = replay_tf.RayReplayBuffer(
        SPEC, 36, num_shards=2, num_streams=3, sampler=sampler, seed=0, **options
    )
    single = replay_tf.ReplayBuffer(SPEC, 36, num_streams=3, sampler=sampler, **options)
    played = [steps(stream, episodes) for stream, episodes in enumerate((4, 1, 2))]
    ray.get(write.remote(sharded.writer(0), played[0]))
    for stream, own in enumerate(played):
        if stream:
            filled(sharded.writer(stream), own).close()
        for one in own:
            single.add_batch(one, stream=stream)
    if sampler != Uniform():
        for buffer in (sharded, single):
            buffer.update_priorities(single.starts(), single.starts() % 5 + 1)
    return sharded, single


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextlib.contextmanager
def warnings_logged():
    handler, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("replay_tf")
    logger.addHandler(handler)
    try:
        yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def stuck(sharded):
    """Shard 1 is alive but times out. After the block it is back."""
    shard = sharded._core.shards[1]

    def block(_, path):
        while os.path.exists(path):
            time.sleep(0.05)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(shard, "timeout", 0.3):
        shard.handle.__ray_call__.remote(block, folder)
        until(lambda: not shard.is_up)
        yield shard
    until(lambda: shard.is_up)


def losing(shard, lost):
    """As on a broken network, this thread's calls of one method do not reach the shard."""

    def call(method, *arguments, call=shard.call):
        is_lost = method == lost and threading.current_thread() is threading.main_thread()
        return call("size") if is_lost else call(method, *arguments)

    return mock.patch.object(shard, "call", call)


def items_probabilities_and_weights_match_a_single_buffer(cluster):
    for sampler, options in (
        (Prioritized(0.7, 0.5), {}),
        (Uniform(), {"codec": "zstd", "history": 2}),
    ):
        sharded, single = twins(sampler, **options)
        padded = Episode(6), Episode(6, "boundary"), Sequence(3, burn_in=2, stride=2)
        chunks = Chunk({"observation": [-1, 0], "action": range(3)}), Chunk({"action": [1]})
        for view in (Step(), Window(2), NStep(2, 0.5), MonteCarlo(0.5), *padded, *chunks):
            streamed = next(iter(sharded.as_dataset(16, view).skip(4)))
            for items, info in (
                sharded.sample(16, view),
                sharded.get(single.starts(view), view),
                streamed,
            ):
                expected, expected_info = single.get(info.keys, view)
                assert_same(items, expected)
                np.testing.assert_allclose(info[1:], expected_info[1:], rtol=1e-6)
        assert len(sharded) == sharded.stats().steps == len(single)
        sharded.close()


def colour_grey_and_strings_cross_in_one_batch(cluster):
    spec = trajectory_spec(replay_tf.ArraySpec((24, 24, 6), np.uint8))
    info = replay_tf.ArraySpec((2,), bytes), replay_tf.ArraySpec((300,), np.float32)
    spec = spec._replace(policy_info=info)
    observers = colour_sliding, lambda t: stack(*range(t, t + 6))
    for codec in ("auto", "zstd"):
        sharded = replay_tf.RayReplayBuffer(spec, 36, num_shards=2, num_streams=2, codec=codec)
        single = replay_tf.ReplayBuffer(spec, 36, num_streams=2)
        for stream, observe in enumerate(observers):
            own = [
                one._replace(observation=observe(t), policy_info=([bytes(t), "go"], [stream] * 300))
                for t, one in enumerate(episode([1] * 4))
            ]
            filled(sharded.writer(stream), own).close()
            for one in own:
                single.add_batch(one, stream=stream)
        assert sharded.stats().unique_frames == 6 + 10 + 2 * (5 + 1 + 1)
        for view in (Window(2), Episode(7), Chunk({"observation": [0], "policy_info/0": [1]})):
            items, info = sharded.sample(16, view)
            assert_same(items, single.get(info.keys, view)[0])
        sharded.close()


def a_palette_that_grows_crosses_with_its_frames(cluster):
    random = np.random.default_rng(0)
    levels = np.arange(16, 257, 16)[:, None, None]
    images = random.integers(levels, size=(16, 32, 32)).astype(np.float32) / 255
    sharded = replay_tf.RayReplayBuffer(replay_tf.ArraySpec((32, 32), np.float32), 16, num_shards=1)
    with sharded.writer(0) as writer:
        for start in range(0, 16, 4):
            filled(writer, images[start : start + 4]).flush()
            items, info = sharded.sample(32)
            assert_same(items, images[info.keys])
    sharded.close()


def frequencies_match_a_single_buffer(cluster):
    for sampler in (Uniform(), Prioritized(0.7)):
        sharded, single = twins(sampler)
        keys, batches = single.starts(NStep(2, 1)), sharded.batches(64, NStep(2, 1))
        drawn = np.concatenate([next(batches)[1].keys for _ in range(150)])
        expected = single.get(keys, NStep(2, 1))[1].probabilities * len(drawn)
        chi_square = ((np.bincount(drawn)[keys] - expected) ** 2 / expected).sum()
        assert chi_square < len(keys) + 4 * math.sqrt(2 * len(keys))
        sharded.close()


def a_checkpoint_round_trips_and_a_misfit_changes_nothing(cluster):
    import tensorflow as tf

    sharded, single = twins(Prioritized())
    with tempfile.TemporaryDirectory() as folder:
        path = tf.train.Checkpoint(replay=sharded).save(f"{folder}/ckpt")
        assert main(["export", path, f"{folder}/rlds"]) == 0
        exported, held = (
            sorted(one.observation.tobytes() for one in buffer.episodes())
            for buffer in (replay_tf.load_dataset(f"{folder}/rlds"), single)
        )
        assert exported == held and len(held) == 3 + 1 + 2
        expected = sharded.sample(9, Window(2))
        sharded.clear()
        with pytest.raises(replay_tf.NotEnoughDataError, match="shard 1: have 0 steps"):
            sharded.sample(1)
        tf.train.Checkpoint(replay=sharded).restore(path).assert_consumed()
        assert_same(sharded.sample(9, Window(2)), expected)
        with replay_tf.RayReplayBuffer(STACK, 9, num_shards=2, num_streams=3) as other:
            filled(other.writer(1), [sliding(0)]).close()
            with pytest.raises(replay_tf.SnapshotError, match="does not fit"):
                tf.train.Checkpoint(replay=other).restore(path)
            assert_same(other.sample(1)[0][0], sliding(0))
    sharded.close()


def a_killed_shard_is_sampled_around_and_returns_from_its_snapshot(cluster):
    import ray

    sharded, single = twins(Prioritized())
    sharded.snapshot_shards()
    writer, batches = filled(sharded.writer(1), steps(7, 1)), sharded.batches(64)
    writer.flush()
    next(batches)
    assert len(sharded) == len(single) + 4
    shard = sharded._core.shards[1]
    shard.stop_watching()  # So that it stays away until it is watched again.
    ray.kill(shard.handle, no_restart=False)
    until(lambda: len(sharded) == len(single) - 4)
    for _ in range(5):
        _, info = next(batches)
    assert set(info.keys % 3) == {0, 2}
    shard.start_watching()
    until(lambda: len(sharded) == len(single))
    assert_same(sharded.get(single.starts())[0], single.get(single.starts())[0])
    filled(writer, steps(9, 1)).close()
    assert len(sharded) == len(single) + 4
    sharded.close()


def shards_keep_their_frames_in_a_directory(cluster):
    import ray
    import tensorflow as tf

    def grow(sharded, first):
        for writer in map(sharded.writer, range(2)):
            with writer:
                for start in range(first, first + 80, 8):  # A chunk's frames share a page.
                    filled(writer, map(noise, range(start, start + 8))).flush()

    def assert_holds(sharded, first):
        assert len(sharded) == 160
        items, info = sharded.sample(200)
        assert_same(items, stacked([noise(first + key // 2 % 80) for key in info.keys]))

    def new(folder):
        options = {"num_shards": 2, "directory": folder / "frames", "keep_saves": 1}
        return replay_tf.RayReplayBuffer(NOISE, 160, **options)

    with tempfile.TemporaryDirectory() as root:
        with new(run := Path(root, "run")) as sharded:
            with pytest.raises(replay_tf.StorageError, match="shard-0: another buffer is using"):
                new(run)
            grow(sharded, 0)
            tf.train.Checkpoint(replay=sharded).save(str(run / "checkpoints" / "ckpt"))
            for first in range(80, 480, 80):  # These displace one another, and no checkpoint.
                grow(sharded, first)
                sharded.snapshot_shards()
            assert sharded.stats().bytes_on_disk > 500_000
            assert len(pages(run / "frames" / "shard-1")) <= 3 * 7
            grow(sharded, 480)
            with warnings_logged() as logged:
                for shard in sharded._core.shards:
                    ray.kill(shard.handle, no_restart=False)
                until(lambda: logged().count("is back") == 2)
            assert_holds(sharded, 400)
        run.rename(moved := Path(root, "moved"))
        assert main(["inspect", str(moved)]) == 0
        with new(moved) as restored:
            restore = tf.train.Checkpoint(replay=restored).restore
            restore(path := str(moved / "checkpoints" / "ckpt-1"))
            assert_holds(restored, 0)
            grow(restored, 80)
            for page in pages(moved / "frames" / "shard-1"):
                page.unlink()
            with pytest.raises(replay_tf.SnapshotError, match=r"shard-1/.*\.page, which is gone"):
                restore(path)
            assert_holds(restored, 80)


def a_checkpoint_without_a_dead_shard_keeps_the_files_of_its_last_snapshot(cluster):
    import ray
    import tensorflow as tf

    def grow(first):
        with sharded.writer(0) as writer:
            for start in range(first, first + 80, 8):
                filled(writer, map(noise, range(start, start + 8))).flush()

    with tempfile.TemporaryDirectory() as root:
        options = {"num_shards": 1, "directory": f"{root}/frames", "keep_saves": 1}
        with replay_tf.RayReplayBuffer(NOISE, 80, **options) as sharded:
            checkpoint, (shard,) = tf.train.Checkpoint(replay=sharded), sharded._core.shards
            grow(0)
            sharded.snapshot_shards()
            shard.stop_watching()  # So that it stays down for now.
            ray.kill(shard.handle, no_restart=False)
            until(lambda: len(sharded) == 0)
            best = checkpoint.write(f"{root}/best")
            shard.start_watching()
            until(lambda: len(sharded) == 80)
            for first in range(80, 720, 80):
                grow(first)
                checkpoint.write(f"{root}/latest")
            assert len(pages(Path(root, "frames", "shard-0"))) <= 3 * 7
            checkpoint.read(best)
            assert_same(sharded.get(range(80))[0], stacked([*map(noise, range(80))]))


def a_flush_reports_once_what_a_restart_lost(cluster):
    import ray

    with replay_tf.RayReplayBuffer(INT, 9999, num_shards=1, num_streams=4) as sharded:
        with mock.patch("replay_tf.actors.writers._LONGEST_HOLD_SECONDS", 1000):
            # With chunks of 128 steps, these have sent all that they were given.
            writers = [filled(sharded.writer(n), range(128)) for n in range(4)]
            busy, leaving, idle, interrupted = writers
            until(lambda: len(sharded) == 4 * 128)
            ray.kill(sharded._core.shards[0].handle, no_restart=False)
            until(lambda: len(sharded) == 0)
            until(lambda: sharded._core.shards[0].is_up)
            for writer in (busy, leaving, interrupted):
                filled(writer, range(1000, 1000 + 5 * 128))  # The last add finds a refusal.
            filled(busy, [7, 8])
        for report in (busy.flush, leaving.close, idle.flush):
            with pytest.raises(replay_tf.ReplayError, match="lost the steps written since"):
                report()
            report()
        with pytest.raises(KeyboardInterrupt), interrupted:
            raise KeyboardInterrupt
        assert len(sharded) == 3 * 5 * 128 + 2  # All that came after the restart is stored.


def a_stuck_shard_misses_no_priorities_and_no_clear(cluster):
    sharded, single = twins(Prioritized())
    keys = single.starts()
    with stuck(sharded):
        for buffer in (sharded, single):
            buffer.update_priorities(keys, keys % 7 + 1)
    np.testing.assert_allclose(*(one.get(keys)[1].probabilities for one in (sharded, single)), 1e-6)
    with stuck(sharded):
        sharded.clear()
    assert len(sharded) == 0
    filled(sharded.writer(1), steps(1, 1)).close()
    with stuck(sharded):
        pass
    assert len(sharded) == 4  # It is cleared only once.
    with stuck(sharded) as shard, losing(shard, "clear"):
        sharded.clear()
    assert len(sharded) == 0
    sharded.close()


def a_checkpoint_without_a_stuck_shard_warns_and_a_restore_reaches_it(cluster):
    import tensorflow as tf

    sharded, single = twins(Uniform())
    checkpoint = tf.train.Checkpoint(replay=sharded)
    with tempfile.TemporaryDirectory() as folder:
        with stuck(sharded), warnings_logged() as text:
            checkpoint.save(f"{folder}/ckpt")
        assert "Shard 1" in text() and "none of its steps" in text()
        with warnings_logged() as text:
            path = checkpoint.save(f"{folder}/ckpt")
        assert "snapshot" not in text()
        filled(sharded.writer(1), steps(7, 1)).close()
        with stuck(sharded), warnings_logged() as text:
            checkpoint.save(f"{folder}/ckpt")
            with pytest.raises(replay_tf.ReplayTimeoutError):
                checkpoint.restore(path)
        assert "Shard 1" in text() and "stale" in text()
        assert len(sharded) == len(single) + 4

        shard = sharded._core.shards[1]
        with losing(shard, "start"):
            checkpoint.restore(path)
        until(lambda: len(sharded) == len(single) and shard.is_up)
        assert_same(sharded.get(single.starts())[0], single.get(single.starts())[0])

        filled(sharded.writer(1), steps(8, 1)).close()
        sharded.close()
        shard.is_up = False  # As after a timeout, and now nothing watches for its return.
        path = checkpoint.save(f"{folder}/ckpt")
        sharded.clear()
        shard.is_up = False
        checkpoint.restore(path)
        assert len(sharded) == len(single) + 4


def a_shard_is_sampled_around_however_ray_reports_its_death(cluster):
    import ray

    sharded, _ = twins(Uniform())
    shard, errors = sharded._core.shards[1], ray.exceptions
    shard.stop_watching()  # So that only sampling finds out.
    ray.kill(shard.handle)
    with pytest.raises(errors.RayActorError):
        until(lambda: ray.get(shard.call("size")) < 0)
    for death in (
        errors.OutOfMemoryError("the node is low on memory"),
        errors.NodeDiedError("the node is gone"),
        errors.ActorUnschedulableError("no node has room"),
        errors.RuntimeEnvSetupError("not on this node"),
        errors.ActorPlacementGroupRemoved(),
        errors.LocalRayletDiedError(),
        errors.WorkerCrashedError(),
    ):

        def get(*arguments, get=ray.get, death=death, **options):
            try:
                return get(*arguments, **options)
            except errors.RayActorError:
                raise death from None

        shard.is_up = True
        with mock.patch.object(ray, "get", get), warnings_logged() as text:
            assert set(sharded.sample(64)[1].keys % 3) == {0, 2}
        assert type(death).__name__ in text()
    sharded.close()


def the_ape_x_config_trains_and_can_be_inspected(cluster):
    with tempfile.TemporaryDirectory() as root:
        command = [sys.executable, "-m", "replay_tf.cli.main"]
        options = [
            "--config=apex_pong_ray",
            f"--root_dir={root}",
            "--steps=1400",
            "--gin_param=actors.count=2",
        ]
        environment = {**os.environ, "RAY_ADDRESS": cluster.address}
        for arguments, expected in (
            (["train", *options], "with 25 updates"),
            (["inspect", root], "2 in 2 shards"),
        ):
            done = subprocess.run(
                [*command, *arguments], env=environment, capture_output=True, text=True, timeout=240
            )
            assert expected in done.stdout, done.stdout + done.stderr


def the_manuals_example_runs(cluster):
    (block,) = (
        one for one in code_blocks(ROOT / "docs/actors.md", "python") if "import ray" in one
    )
    run_python(block, RAY_ADDRESS=cluster.address)


def nodes_of(sharded):
    import ray

    where = lambda _: ray.get_runtime_context().get_node_id()  # noqa: E731
    return ray.get([shard.handle.__ray_call__.remote(where) for shard in sharded._core.shards])


def what_needs_one_process_is_refused_in_a_sentence(cluster):
    with replay_tf.RayReplayBuffer(SPEC, 36, num_shards=1) as sharded:
        for name, call in {
            "VectorWriter": lambda: replay_tf.VectorWriter(sharded, None),
            "epochs": lambda: sharded.epochs(1),
        }.items():
            with pytest.raises(replay_tf.InvalidArgumentError, match=f"^{name} needs [^.]* Ray$"):
                call()


def shards_go_to_the_nodes_in_turn(cluster):
    with replay_tf.RayReplayBuffer(STACK, 36, num_shards=4) as sharded:
        assert nodes_of(sharded) == 2 * sorted(node.node_id for node in cluster.list_all_nodes())


def a_shard_moves_when_its_node_dies(cluster):
    sharded, single = twins(Uniform())
    sharded.snapshot_shards()
    assert len(set(nodes_of(sharded))) == 2
    cluster.remove_node(next(iter(cluster.worker_nodes)))
    until(lambda: len(sharded) < len(single))
    until(lambda: len(sharded) == len(single))
    assert len(set(nodes_of(sharded))) == 1
    assert_same(sharded.get(single.starts())[0], single.get(single.starts())[0])
    sharded.close()


SCENARIOS = [
    items_probabilities_and_weights_match_a_single_buffer,
    colour_grey_and_strings_cross_in_one_batch,
    a_palette_that_grows_crosses_with_its_frames,
    frequencies_match_a_single_buffer,
    what_needs_one_process_is_refused_in_a_sentence,
    a_checkpoint_round_trips_and_a_misfit_changes_nothing,
    a_killed_shard_is_sampled_around_and_returns_from_its_snapshot,
    shards_keep_their_frames_in_a_directory,
    a_checkpoint_without_a_dead_shard_keeps_the_files_of_its_last_snapshot,
    a_flush_reports_once_what_a_restart_lost,
    a_stuck_shard_misses_no_priorities_and_no_clear,
    a_checkpoint_without_a_stuck_shard_warns_and_a_restore_reaches_it,
    a_shard_is_sampled_around_however_ray_reports_its_death,
    *([the_ape_x_config_trains_and_can_be_inspected] if HAS_TF_AGENTS else []),
    the_manuals_example_runs,
    shards_go_to_the_nodes_in_turn,
    a_shard_moves_when_its_node_dies,
]


def run_all(scenarios):
    """Returns each scenario's traceback, or None where it passed."""
    failures = {}
    with local_cluster() as cluster:
        for scenario in scenarios:
            try:
                failures[scenario.__name__] = scenario(cluster)
            except BaseException:
                failures[scenario.__name__] = traceback.format_exc()
    return failures
