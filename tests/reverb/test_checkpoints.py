"""For a new format version, add a fixture with `python -m tests.reverb.test_checkpoints`."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import ReplayBuffer, SnapshotError, reverb
from replay_tf.core.snapshots import stream
from replay_tf.core.snapshots.saving import Part
from tests.helpers import INT, STACK, stack
from tests.reverb.parts import (
    check_invariants,
    drained,
    frame_store,
    last,
    limiters,
    numbered,
    restore,
    sample,
    selectors,
    served,
    size,
    snapshot_of,
    table,
    write,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
Checkpointer = reverb.platform.checkpointers_lib.DefaultCheckpointer


def empty(**options):
    tables = table(sampler=selectors.Prioritized(0.5), max_size=6), reverb.Table.queue("queue", 2)
    return served(*tables, table("other"), **options)


def step(t):
    """Makes a step without a random generator, whose stream may change between versions."""
    return {"image": stack(t, t + 1, t + 2), "t": t}


def example(**options):
    """Makes a server with evicted, deleted and waiting items, two layouts and an open writer."""
    tf.random.set_seed(3)
    server, client = empty(**options)
    writer = client.trajectory_writer(3)
    for t in range(12):
        writer.append(step(t))
        if 2 <= t < 10:
            writer.create_item("t", t, last(writer, 2))
        if 2 <= t < 6:
            writer.create_item(
                "queue", 1, [writer.history["image"][-3], writer.history["t"][[-1, -3]]]
            )
    client.insert(np.float32(2.5), {"other": 1})
    client.mutate_priorities("t", deletes=[next(client.sample("t"))[0].info.key])
    return server, client, writer


def future(client):
    counts = {"t": 20, "queue": 4, "other": 1}
    draws = (client.sample(name, count, emit_timesteps=False) for name, count in counts.items())
    return [(info, [one.tolist() for one in data]) for each in draws for info, data in each]


def test_a_new_server_goes_on_from_the_latest_checkpoint(tmp_path):
    _, client, _ = example(checkpointer=Checkpointer(tmp_path / "new" / "folder"))
    client.checkpoint()
    client.insert(numbered(50), {"t": 99})
    path = client.checkpoint()
    assert os.listdir(tmp_path / "new" / "folder") == [os.path.basename(path)]
    expected = future(client)
    for checkpointer in (Checkpointer(Path(path).parent), Checkpointer(tmp_path, "", path)):
        server, resumed = empty(checkpointer=checkpointer)
        assert future(resumed) == expected
        for name in resumed.server_info():
            resumed.reset(name)
        assert len(frame_store(server)) == 0


def test_other_places_for_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert Path(example()[1].checkpoint()).is_relative_to(tmp_path)
    example(checkpointer=Checkpointer("ram://tables/here"))[1].checkpoint()
    assert size(empty(checkpointer=Checkpointer("ram://tables/here"))[1]) == 5


def test_a_failed_checkpoint_leaves_the_one_before(tmp_path, monkeypatch):
    _, client, _ = example(checkpointer=Checkpointer(tmp_path))
    before = Path(client.checkpoint()).read_bytes()
    client.reset("t")
    monkeypatch.setattr(os, "fsync", lambda _: open(tmp_path / "full" / "disk"))
    with pytest.raises(OSError):
        client.checkpoint()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_snapshot_is_of_one_moment():
    server, client, _ = example()
    saving = stream.Snapshot(*server._core.get_state())
    expected = future(client)
    write(client, range(100, 1500))
    restore((again := empty())[0], b"".join(saving))
    assert future(again[1]) == expected


def test_a_server_is_a_trackable_whose_writers_go_on_after_a_restore(tmp_path):
    server, client, _ = example()
    path = tf.train.Checkpoint(server=server).save(tmp_path / "ckpt")
    other, resumed = empty()
    writer = resumed.trajectory_writer(3)
    for t in range(70, 75):
        writer.append(numbered(t))
    writer.create_item("other", 1, last(writer, 1))
    tf.train.Checkpoint(server=other).restore(path).assert_consumed()
    assert future(resumed) == future(client)
    writer.append(numbered(75))
    writer.create_item("queue", 1, last(writer, 3))
    assert drained(resumed, "queue") == [[73, 74, 75]]
    check_invariants(other)


def test_the_new_server_s_settings_hold(caplog):
    server, client = served(table(max_size=50))
    write(client, range(40))
    smaller, client = served(table("added"), reverb.Table.queue("t", 3))
    restore(smaller, snapshot_of(server))
    assert "holds 40 items" in caplog.text and drained(client) == [[37], [38], [39]]
    write(client, [1, 2, 3]).flush(timeout_ms=0)


@pytest.mark.parametrize("ratio", [2, 7])
def test_a_changed_ratio_lets_both_sides_go_on(ratio):
    server, client = served(table(limiter=limiters.SampleToInsertRatio(2, 10, 50)))
    for t in range(90):
        write(client, [t])
        list(client.sample("t", 2) if t >= 10 else ())
    own = table(limiter=limiters.SampleToInsertRatio(ratio, 10, 60))
    restore(served(own)[0], snapshot_of(server))
    assert own.info.current_size == 90 and own.can_insert(4) and own.can_sample(50)


def test_a_key_from_before_a_restore_is_not_given_again():
    server, client = served()
    data, keys = snapshot_of(server), set()
    for _ in range(2):
        write(client, [0])
        keys.add(sample(client)[0].key)
        restore(server, data)
    assert len(keys) == 2


def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    server, client = served(table(sampler=selectors.Prioritized(1)))
    write(client, [5])
    negative, own = served(table(sampler=selectors.MinHeap()))
    write(own, [1], priority=-1)
    ReplayBuffer(INT, 5).save(tmp_path / "buffer")
    whole = snapshot_of(server)
    for data, words in [
        (snapshot_of(example()[0]), "has the table 'queue'"),
        (snapshot_of(negative), "from 0"),
        ((tmp_path / "buffer").read_bytes(), "not of a Reverb server"),
        (whole[:-1], "truncated"),
        (whole[:-40] + b"?" + whole[-39:], "checksum"),
    ]:
        with pytest.raises(SnapshotError, match=words):
            restore(server, data)
    assert sample(client)[1] == [5]


SIGNATURE = {
    "image": tf.TensorSpec([None, *STACK.shape], tf.uint8),
    "t": tf.TensorSpec([None], tf.int64),
}


@pytest.mark.parametrize("saved_under", [None, SIGNATURE])
@pytest.mark.parametrize(
    "signature, field",
    [
        ({**SIGNATURE, "t": tf.TensorSpec([None], tf.int32)}, "field 't'"),
        ({**SIGNATURE, "t": tf.TensorSpec([2], tf.int64)}, "field 't'"),
        ({**SIGNATURE, "image": tf.TensorSpec([None, 9, 9], tf.uint8)}, "field 'image'"),
        ({**SIGNATURE, "extra": tf.TensorSpec([None])}, "'extra'"),
        ({"image": SIGNATURE["image"]}, "'t'"),
    ],
)
def test_a_checkpoint_under_another_signature_is_refused(signature, field, saved_under, tmp_path):
    saved, client = served(table(signature=saved_under), checkpointer=Checkpointer(tmp_path))
    write(client, range(4), length=2), write(client, range(3), length=3)
    before = (file := Path(client.checkpoint())).read_bytes()
    with pytest.raises(SnapshotError, match=field):
        served(table(signature=signature), checkpointer=Checkpointer(tmp_path))
    assert file.read_bytes() == before
    server, _ = served(table(signature=signature))
    untouched, path = snapshot_of(server), tf.train.Checkpoint(server=saved).save(tmp_path / "ckpt")
    with pytest.raises(SnapshotError, match=field):
        tf.train.Checkpoint(server=server).restore(path)
    assert snapshot_of(server) == untouched
    for fitting in (SIGNATURE, None):
        assert size(served(table(signature=fitting), checkpointer=Checkpointer(tmp_path))[1]) == 4


def test_a_checkpoint_whose_fields_had_other_names_is_refused():
    saved, client = served(table(signature=SIGNATURE))
    write(client, range(3))
    server, resumed = served(table(signature={"image": SIGNATURE["image"], "u": SIGNATURE["t"]}))
    with pytest.raises(SnapshotError, match=r"saved with .*'t'.* now has .*'u'"):
        restore(server, snapshot_of(saved))
    assert size(resumed) == 0


def test_inserted_steps_restore_under_their_signature_without_a_time_axis():
    signature = {"weights": tf.TensorSpec([3], tf.float64)}
    saved, client = served(table(signature=signature))
    client.insert({"weights": np.ones(3)}, {"t": 1})
    server, resumed = served(table(signature=signature))
    restore(server, snapshot_of(saved))
    assert size(resumed) == 1


def test_a_checkpoint_by_reverb_itself_is_not_passed_over(tmp_path):
    (tmp_path / "2024-01-01T00:00:00+00:00").mkdir()
    (tmp_path / "2024-01-01T00:00:00+00:00" / "DONE").touch()
    with pytest.raises(SnapshotError, match="Reverb itself"):
        empty(checkpointer=Checkpointer(tmp_path))


def test_a_snapshot_that_is_wrong_under_a_right_checksum_is_refused_or_sound():
    server, _, _ = example()
    manifest, parts = server._core.get_state()
    chunks = [b"".join(bytes(stream.as_bytes(one)) for one in part.chunks) for part in parts]
    chunks[-3] = bytes(parts[-3].size)  # A mapped file's checksums lie around the payloads.
    random, refused = np.random.default_rng(0), 0
    (target, client), text = empty(), json.dumps(manifest).replace("e+308", "e+30")
    digits = [at for at, letter in enumerate(text) if letter.isdigit()]
    for _ in range(600):
        changed, letters = [bytearray(chunk) for chunk in chunks], list(text)
        if random.random() < 0.2:
            letters[random.choice(digits)] = str(random.integers(1, 10))
        else:
            part = changed[random.choice([0, 1, 2, 3, 5, -2, -2, -2])]
            part[random.integers(len(part))] = random.choice([0, 1, 2, 49, 127, 255])
        data = stream.Snapshot(
            json.loads("".join(letters)), [Part(len(one), [one]) for one in changed]
        )
        try:
            restore(target, b"".join(data))
        except SnapshotError:
            refused += 1
            continue
        for name, own in target._service.tables.items():
            if own.can_sample(1):
                list(client.sample(name, emit_timesteps=False))
    assert 100 < refused < 550


@pytest.mark.parametrize("version", range(2, stream.VERSION + 1))
def test_a_released_format_opens_whole(version):
    _, client = empty(checkpointer=Checkpointer(FIXTURES / f"format_{version}"))
    got, expected = future(client), future(example()[1])
    assert [data for _, data in got[20:]] == [data for _, data in expected[20:]]
    for info, (images, times) in got[:20]:
        assert images == [step(t)["image"].tolist() for t in times] and times[1] == info.priority
    assert len({info.key for info, _ in got[:20]}) == size(client) == 5


if __name__ == "__main__":
    example(checkpointer=Checkpointer(FIXTURES / f"format_{stream.VERSION}"))[1].checkpoint()


def test_a_checkpointer_of_your_own_is_refused_before_anything_is_stored():
    class Own(reverb.checkpointers.CheckpointerBase):
        pass

    with pytest.raises(NotImplementedError, match="a DefaultCheckpointer"):
        empty(checkpointer=Own())
