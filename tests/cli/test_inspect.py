import gc
import io
import json
import os
import shutil
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from replay_tf import ArraySpec, Prioritized, ReplayBuffer
from replay_tf.cli.main import main
from replay_tf.inspection import sources
from tests.core.codecs.test_jpeg import FILES, cut_in_its_scan, holding
from tests.core.frames.disk.parts import contents, grown, new_buffer, pages
from tests.helpers import INT, STACK, episode, filled, sliding, step, trajectory_spec


def example(spec=STACK, observe=sliding, **options):
    steps = (
        episode([9, 9]) + episode([1, 2], first=10) + episode([4, 1, 0], first=20) + [step(30, 0)]
    )
    buffer = ReplayBuffer(trajectory_spec(spec), 10, sampler=Prioritized(beta=lambda: 1), **options)
    return filled(buffer, (one._replace(observation=observe(one.observation)) for one in steps))


@pytest.mark.parametrize("target", ["file", "ckpt-1", "ckpt-1.index", "checkpoint", "."])
def test_it_reads_whatever_holds_a_buffer(tmp_path, capsys, target):
    buffer = example()
    buffer.save(tmp_path / "file")
    tf.train.Checkpoint(deep=tf.train.Checkpoint(replay=buffer)).save(str(tmp_path / "ckpt"))
    assert main(["inspect", str(tmp_path / target), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["steps"], figures["unique_frames"]) == (10, buffer.stats().unique_frames)
    assert (figures["episodes"], figures["returns"]) == (2, {"min": 3, "mean": 4, "max": 5})
    assert figures["spec"]["observation"] == {"shape": [24, 24, 3], "dtype": "uint8", "frames": 2}


@pytest.mark.parametrize("name", ["file", "ckpt.data-00000-of-00001", "ckpt.index"])
def test_damage_gives_one_line_and_a_failing_status(tmp_path, capsys, name):
    example().save(tmp_path / "file")
    tf.train.Checkpoint(replay=example()).write(str(tmp_path / "ckpt"))
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 5] ^= 1
    (tmp_path / name).write_bytes(data)
    assert main(["inspect", str(tmp_path / name)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "damaged" in line


@pytest.mark.parametrize("target", ["file", "ckpt-1", "ckpt-1.index", "checkpoint", ""])
def test_it_reads_and_draws_under_a_scheme(tmp_path, monkeypatch, capsys, target):
    monkeypatch.chdir(tmp_path)
    folder = f"ram://{tmp_path.name}"
    example().save(f"{folder}/file")
    tf.train.Checkpoint(replay=example()).save(f"{folder}/ckpt")
    pictures = [f"--{kind}={folder}/pictures/x.{kind}" for kind in ("png", "gif")]
    assert main(["inspect", f"{folder}/{target}", "--json", *pictures]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 10
    assert not os.listdir(tmp_path)
    for kind in ("png", "gif"):
        with tf.io.gfile.GFile(f"{folder}/pictures/x.{kind}", "rb") as file:
            assert Image.open(io.BytesIO(file.read())).format == kind.upper()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["~nobody_here/x"], "home folder that does not exist"),
        (["file", "--png=~nobody_here/x"], "home folder that does not exist"),
        (["file", "--gif=nowhere://x"], "no file system for nowhere://"),
        (["ram://nothing/here"], "no run, checkpoint or saved buffer at ram://nothing/here"),
        (["a[1]"], "has a '[' in it; move or rename it"),
        (["a\\b/ckpt-1"], "has a '\\' in it; move or rename it"),
    ],
)
def test_a_path_that_cannot_work_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    example().save("file")
    for folder in ("a[1]", "a\\b"):
        tf.train.Checkpoint(replay=example()).save(f"{folder}/ckpt")
    assert main(["inspect", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_checkpoint_under_a_wildcard_can_be_read(tmp_path):
    tf.train.Checkpoint(replay=example()).save(str(tmp_path / "why?" / "ckpt"))
    assert main(["inspect", str(tmp_path / "why?")]) == 0
    prefix = tf.train.Checkpoint(replay=example()).write(str(tmp_path / "a[b" / "ckpt"))
    assert main(["inspect", prefix]) == 0


def test_it_decodes_jpegs_and_names_a_damaged_one(tmp_path, capsys):
    holding(FILES).save(tmp_path / "sound")
    holding([*FILES, cut_in_its_scan(FILES[0])]).save(tmp_path / "damaged")
    assert main(["inspect", str(tmp_path / "sound")]) == 0
    assert main(["inspect", str(tmp_path / "damaged")]) == 1
    assert f"of the item at key {len(FILES)}" in capsys.readouterr().err


def test_it_names_the_channels_that_were_given(tmp_path, capsys):
    example(frames=(-1, 3)).save(tmp_path / "file")
    assert main(["inspect", str(tmp_path / "file")]) == 0
    assert "images of 3 channels along axis 2" in capsys.readouterr().out


def test_names_and_strings_from_a_file_cannot_drive_the_terminal(tmp_path, capsys):
    buffer = ReplayBuffer({"\x1b[2J": INT, "text": ArraySpec((), str)}, 5)
    filled(buffer, [{"\x1b[2J": 0, "text": "\x1b]0;\n"}] * 2).save(tmp_path / "file")
    assert main(["inspect", str(tmp_path / "file")]) == 0
    output = capsys.readouterr().out
    assert "\\x1b[2J: int32[]" in output and '2 x "\\x1b]0;\\n"' in output
    assert main(["inspect", str(tmp_path / "file"), f"--png={tmp_path}/x.png"]) == 1
    assert "no images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((24, 24, 4), {}),
        ((4, 24, 24), {}),
        ((24, 24, 9), {}),
        ((2, 24, 24, 3), {}),
        ((24, 24, 8), {"frames": (-1, 4)}),
        ((4, 24, 24), {"frames": (0, 2)}),
        ((24, 24), {"history": 2}),
    ],
)
def test_pictures_show_the_stored_pixels(tmp_path, shape, options):
    shade = lambda t: np.full(shape, 100 + t, np.uint8)  # noqa: E731
    example(ArraySpec(shape, np.uint8), shade, **options).save(tmp_path / "file")
    pictures = [f"--png={tmp_path}/sheet.png", f"--gif={tmp_path}/episode.gif"]
    assert main(["inspect", str(tmp_path / "file"), *pictures]) == 0
    with Image.open(tmp_path / "sheet.png") as sheet, Image.open(tmp_path / "episode.gif") as gif:
        large_areas = np.flatnonzero(np.bincount(np.asarray(sheet)[..., 0].ravel()) > 20_000)
        assert {110, 111, 112, 120, 123} <= set(large_areas)
        shades = [gif.seek(at) or gif.convert("L").getpixel((99, 99)) for at in range(gif.n_frames)]
    assert shades == [120, 121, 122, 123]


RED, GREEN, BLUE = (200, 10, 10), (10, 200, 10), (10, 10, 200)


def robot():
    """Returns a buffer with an instruction and three cameras: plain, channel-first and encoded."""
    encoded = io.BytesIO()
    Image.new("RGB", (30, 20), BLUE).save(encoded, "PNG")

    def observe(t):
        return {
            "front": np.full((24, 24, 3), RED, np.uint8),
            "wrist": np.full((32, 32, 3), GREEN, np.uint8).T,
            "packed": encoded.getvalue()[: 30 if t == 22 else None],
            "joints": np.zeros((40, 7), np.float32),
            "instruction": "öffne die Tür" if t < 20 else "wait",
        }

    spec = {"front": STACK, "wrist": ArraySpec((3, 32, 32), np.uint8)}
    spec |= {"packed": ArraySpec((), bytes), "instruction": ArraySpec((), str)}
    return example(spec | {"joints": ArraySpec((40, 7), np.float32)}, observe)


def test_it_counts_and_shows_strings(tmp_path, capsys):
    robot().save(tmp_path / "file")
    assert main(["inspect", str(tmp_path / "file"), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["spec"]["observation/instruction"]["dtype"] == "string"
    found = figures["strings"]["observation/instruction"]
    assert (found["distinct"], found["bytes"]) == (2, 15 + 4)
    assert {(one["text"], one["count"]) for one in found["commonest"]} == {
        ("öffne die Tür", 5),
        ("wait", 5),
    }
    assert main(["inspect", str(tmp_path / "file")]) == 0
    output = capsys.readouterr().out
    assert '5 x "öffne die Tür"' in output and "1 x (30 B, not text)" in output


def test_pictures_show_every_camera_in_colour(tmp_path):
    robot().save(tmp_path / "file")
    pictures = [f"--{kind}={tmp_path}/x.{kind}" for kind in ("png", "gif")]
    assert main(["inspect", str(tmp_path / "file"), *pictures]) == 0
    for kind in ("png", "gif"):
        with Image.open(tmp_path / f"x.{kind}") as image:
            areas = {colour: count for count, colour in image.convert("RGB").getcolors(1 << 16)}
        assert min(areas[colour] for colour in (RED, GREEN, BLUE)) >= 150 * 100


def test_it_finds_verifies_and_leaves_alone_the_frames_of_a_directory(tmp_path, capsys):
    def inspected(*arguments):
        status, said = main(["inspect", *map(str, arguments), "--json"]), capsys.readouterr()
        return said.err if status else json.loads(said.out)

    run, copy, elsewhere = tmp_path / "run", tmp_path / "a" / "copy", tmp_path / "b" / "other"
    buffer = grown(new_buffer(run / "frames"))
    tf.train.Checkpoint(replay=buffer).save(str(run / "checkpoints" / "ckpt"))
    on_disk, before = buffer.stats().bytes_on_disk, contents(grown(buffer) and run / "frames")
    figures = inspected(run)
    assert (figures["steps"], figures["bytes_on_disk"]) == (80, on_disk)
    assert figures["bytes_in_memory"] == figures["bytes_used"] - on_disk
    assert contents(run / "frames") == before
    shutil.copytree(run, copy)
    assert inspected(copy)["directories"] == [str(copy / "frames")]
    shutil.move(copy / "frames", elsewhere)
    shutil.rmtree(run)
    assert f"{run}/frames/replay_tf-" in inspected(copy)
    assert inspected(copy, f"--directory={elsewhere}")["steps"] == 80
    for page in pages(elsewhere):
        page.write_bytes(page.read_bytes()[::-1])
    assert ".page fails its checksum" in inspected(copy, f"--directory={elsewhere}")


def test_a_file_that_would_crowd_memory_passes_through_a_temporary_folder(
    tmp_path, monkeypatch, capsys
):
    grown(new_buffer()).save(tmp_path / "file")
    monkeypatch.setattr(sources, "_max_bytes_in_memory", lambda: 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert main(["inspect", str(tmp_path / "file")]) == 0
    gc.collect()
    assert "on disk" in capsys.readouterr().out and os.listdir(tmp_path) == ["file"]
