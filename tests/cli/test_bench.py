"""That the benchmark runs and checks what it samples. Its figures are no business of a test."""

import contextlib
import functools
import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import ReplayError
from replay_tf.benchmarks import clips, peers, robot_data, roles, timing, trials
from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.benchmarks.recordings import FIRST, LAST, MID, Recording, episode_of
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.simulators import PALETTED, SIMULATORS
from replay_tf.benchmarks.suites import colour, dqn, priorities, processes, recorded, traced
from replay_tf.benchmarks.tables import mean_png_bytes
from replay_tf.benchmarks.workloads import Case, Workload
from replay_tf.cli.main import main
from tests.endurance.measuring import in_this_process, isolated
from tests.helpers import HAS_TF_AGENTS


@pytest.fixture
def briefly(tmp_path, recordings, monkeypatch):
    """Runs suites in this process, on Pong and a clip, with the shortest turns and no simulator."""
    for simulator in SIMULATORS.values():
        monkeypatch.setitem(sys.modules, simulator.package, None)
    for module in (trials, traced, dqn, priorities, processes):
        monkeypatch.setattr(module, "isolated", in_this_process)
    in_turns = timing.in_turns
    monkeypatch.setattr(timing, "in_turns", lambda timers, *_: in_turns(timers, 1, 0.002))
    clip = np.random.default_rng(0).integers(256, size=(40, 24, 32, 3), dtype=np.uint8)
    np.save(tmp_path / "clip.npy", clip)

    def run(suites, with_clip=False):
        options = f"--games=pong --scale=0 --output={tmp_path} --recordings={recordings}".split()
        options += [f"--clip={tmp_path}/clip.npy"] if with_clip else []
        assert main(["bench", f"--suites={suites}", *options]) == 0
        return json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.mark.long
def test_a_small_run_gives_a_table_json_and_a_chart(tmp_path, recordings, capsys):
    options = [
        "--games=pong",
        "--scale=0.001",
        f"--output={tmp_path}",
        f"--recordings={recordings}",
    ]
    assert main(["bench", "--suites=atari", *options]) == 0
    output, results = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())
    summary = results["tables"]["Atari, geometric mean over the games"]
    assert summary["replay_tf"]["exact"] and ("TFUniformReplayBuffer" in summary) == HAS_TF_AGENTS
    assert "Skipped Reverb" in output and "resident B/step at" in output
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_a_quick_run_measures_a_clip_once_and_skips_absent_simulators(
    tmp_path, monkeypatch, capsys
):
    for simulator in SIMULATORS.values():
        monkeypatch.setitem(sys.modules, simulator.package, None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trials, "isolated", in_this_process)
    np.save("depth.npy", np.random.default_rng(0).integers(4000, size=(40, 24, 32), dtype="u2"))
    options = "--quick --suites=colour --clip=depth.npy --scale=0.001 --recordings=none --output=."
    assert main(["bench", *options.split()]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    memory, speed = (results["tables"][f"Colour: {what}"] for what in ("memory", "speed"))
    assert list(memory) == ["depth.npy", "geometric mean"]
    assert memory["depth.npy"].items() >= {"steps": 40, "observation": "uint16 24x32"}.items()
    assert memory["depth.npy"]["PNG B/step"] > 24 * 32 and speed["depth.npy"]["exact"]
    assert len(results["targets"]) == (5 if HAS_TF_AGENTS else 1)
    assert "Skipped crafter" in capsys.readouterr().out and (tmp_path / "chart.png").exists()


@pytest.mark.long
@pytest.mark.tf_agents
def test_traced_reading_is_timed_in_each_mode_and_alone_only_once(briefly):
    results = briefly("colour,traced", with_clip=True)
    tables = results["tables"]
    assert sum(": traced" in target["name"] for target in results["targets"]) == 4 + 2 * 3 * 2
    for mode in ("alone", "prefetched", "beside CartPole"):
        assert tables[f"Traced, Atari, {mode}"]["pong"]["ours 256x2 µs"] > 0
    assert "CartPole steps/s, ours 32x2" in tables["Traced, colour, beside CartPole"]["clip.npy"]
    earlier = tables["Colour: speed"]["clip.npy"]
    assert tables["Traced, colour, alone"]["clip.npy"] == {
        f"{batch}x2: x TFUniform": earlier[f"traced {batch}x2: x TFUniform"] for batch in (32, 256)
    }


@pytest.mark.long
@pytest.mark.tf_agents
def test_scaled_floats_and_paletted_frames_are_held_to_their_targets(
    briefly, recordings, monkeypatch
):
    frames = np.random.default_rng(0).integers(4, size=(300, 12, 16, 3), dtype=np.uint8)
    Recording(PALETTED, recordings).write_part(0, iter([episode_of(frames)]), 300)
    monkeypatch.setattr(colour, "SCALINGS", ["x / 255"])
    results = briefly("few_values", with_clip=True)
    floats = results["tables"]["Scaled float32 images"]
    assert list(floats) == ["pong, x / 255", "clip.npy, x / 255"]
    assert results["tables"]["Paletted frames"][PALETTED]["32x2: x TFUniform"] > 0
    assert len(results["targets"]) == 2 * 3 + 1
    assert not colour.colour_cases(Options(recordings, scale=0), Report())


@pytest.mark.long
@pytest.mark.tf_agents
def test_a_write_back_loop_and_dqn_are_measured_beside_the_peer(briefly):
    results = briefly("write_back,dqn")
    slowdowns, training = results["tables"].values()
    assert len(slowdowns) == 4 and all(row["slowdown"] > 0 for row in slowdowns.values())
    assert list(training) == ["TFHashedReplayBuffer", "TFUniformReplayBuffer", "ratio"]
    assert all(row["updates/s"] > 0 for row in training.values())
    assert len(results["targets"]) == 2 + 1


@pytest.mark.long
def test_priorities_and_actors_are_measured(briefly):
    draws, writers = briefly("priorities,actors")["tables"].values()
    assert draws["replay_tf"]["µs"] > 0 and writers["replay_tf"]["B/step crossing"] > 0


@pytest.mark.long
@pytest.mark.tf_agents
def test_the_stand_in_is_measured_through_tf_agents():
    case = Case("noise", Workload("noise"), 50)
    steps = list(trials.numbered_steps(case))
    with contextlib.closing(trials.filled(peers.STAND_IN, case)) as peer:
        for dataset in peer.ways_to_read(4).values():
            for number, pair in zip(*peer.unpack(next(iter(dataset)))):
                assert np.array_equal(pair, [one.observation for one in steps[number : number + 2]])


class RoleInThisProcess:
    """Stands in for a process of the `processes` suite, which would only cost seconds to start."""

    def __init__(self, role, name, case):
        self._role = role(name, case)

    def call(self, method, *arguments):
        return getattr(self._role, method)(*arguments)

    def close(self):
        for server in getattr(self._role, "_servers", []):
            server.close()


@pytest.fixture
def roles_in_this_process(monkeypatch):
    monkeypatch.setattr(processes, "_Process", RoleInThisProcess)
    monkeypatch.setattr(processes, "BATCHES", (4,))
    monkeypatch.setattr(roles, "BATCHES", (4,))
    monkeypatch.setattr(processes, "_MOST_STEPS_A_TURN", 700)


@pytest.mark.long
@pytest.mark.tf_agents
def test_a_server_a_writer_and_a_learner_are_measured(briefly, roles_in_this_process):
    figures = briefly("processes")["tables"][f"Across processes: {peers.STAND_IN}"]["pong"]
    columns = ["steps written/s", "server B/step", "4x2/s", "4x2/s beside the writer"]
    assert list(figures) == columns and all(figures.values())


@pytest.mark.long
@pytest.mark.tf_agents
def test_a_learner_that_gets_other_frames_than_were_written_says_so():
    case = Case("noise", Workload("noise"), 20)
    kinds = (roles.Server, roles.Writer, roles.Learner)
    server, writer, learner = (kind(peers.STAND_IN, case) for kind in kinds)
    port = server.serve(case.steps)
    writer.connect(port)
    learner.connect(port)
    writer.write(case.steps)
    way, *_ = learner.trace(2)
    assert learner.check(way, writer.digests())[0]
    assert not learner.check(way, writer.digests()[::-1])[0]


def test_a_role_is_played_in_another_process_and_its_errors_come_back():
    process = processes._Process(roles.Role, peers.STAND_IN, Case("noise", Workload("noise"), 1))
    with contextlib.closing(process):
        assert process.call("resident_bytes") > 0
        with pytest.raises(AttributeError, match="absent"):
            process.call("absent")


def run_recorded_suite(clip):
    """Runs it briefly in this process, which is in a namespace, and then with a peer that errs."""
    recorded.isolated = in_this_process
    recorded.BATCHES, recorded._GROWTH, recorded._TURN_SECONDS = (8,), 2, 0.002
    robot_data.SHUFFLED_ITEMS = 50
    options = Options(clip.parent, scale=0, clips=(Case("clip", Workload(str(clip)), 40),))
    report = Report()
    recorded.recorded(options, report)
    robot_data.write_rlds(clip.parent / "rlds", np.load(clip), 100)
    buffers = {recorded._ENCODED: recorded._load(clip.parent, recorded._ENCODED)}
    _, pipeline = robot_data.tfds_ways(clip.parent / "rlds", 8).popitem()
    images, actions = next(pipeline.as_numpy_iterator())
    with pytest.raises(ReplayError, match="different items"):
        recorded._require_same(recorded._ENCODED, buffers, (images[::-1], actions))
    return vars(report)


@pytest.mark.long
@pytest.mark.skipif(loopback_prefix() is None, reason="TFDS runs only in a loopback-only namespace")
def test_recorded_data_is_measured_beside_peers_that_give_the_same_items(tmp_path, colour_screens):
    np.save(tmp_path / "clip.npy", colour_screens[:40, :64, :64])
    found = isolated(run_recorded_suite, tmp_path / "clip.npy", loopback_only=True)
    for rows in found["tables"].values():
        assert len(rows) == 5 and all(row["ms, 8"] > 0 for row in rows.values())
    assert len(found["targets"]) == 2 * (2 + 4) + 1


def test_a_suite_that_has_moved_says_where_to(capsys):
    assert main(["bench", "--suites=atari,fuzz"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "unknown suite 'fuzz'" in line and "make endurance SUITES=fuzz" in line


def test_the_fastest_way_counts_and_every_way_takes_every_turn():
    taken = []

    def timer(name, length, seconds):
        taken.append(name)
        return timing.Turn(1, 0, length)

    lengths = {"ours": {"plain": 2}, "theirs": {"slow": 9, "fast": 3, "slower": 10}}
    ways = {
        buffer: {way: functools.partial(timer, way, length) for way, length in own.items()}
        for buffer, own in lengths.items()
    }
    fastest = timing.fastest_in_turns(ways, 2)
    assert taken == ["plain", "slow", "fast", "slower"] * 2
    assert fastest["theirs"].way == "fast" and fastest["theirs"].over(fastest["ours"]) == 1.5


def test_a_traced_loop_reads_every_element_and_each_turn_starts_anew():
    seen = []

    def noted(number):
        seen.append(int(number))
        return number

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    numbers = tf.data.Dataset.counter().map(lambda n: tf.numpy_function(noted, [n], tf.int64))
    timer = timing.traced_loop(numbers.with_options(options))
    turn = timer(0)
    assert seen == list(range(2 * turn.repeats))  # As many are read to warm up.
    assert len(timing.in_turns({"traced": timer}, 3, seconds=0.01)["traced"].times) == 3
    assert seen.count(0) == 1 + 3


def test_a_clocked_loop_uses_every_element_and_leaves_out_the_caller_s_time(monkeypatch):
    @contextlib.contextmanager
    def slow_to_enter(step, clock):
        time.sleep(0.01)
        entered.append(time.time())
        yield []

    monkeypatch.setattr(timing, "busy_thread", slow_to_enter)
    entered, used = [], tf.Variable(0)
    timer = timing.clocked_loop(tf.data.Dataset.counter(), time.time, lambda _: used.assign_add(1))
    used.assign(0)
    turn = timer(0.01)
    assert entered[0] < turn.start <= turn.end - 0.01
    assert 0 < turn.repeats < used.numpy()  # The warm-up is not counted.


def test_a_busy_thread_s_rate_counts_only_the_steps_within_the_turn():
    steps, start = threading.Semaphore(0), time.time()
    with timing.busy_thread(steps.release, time.time) as ends:
        steps.acquire()
    end = time.time() + 1
    assert timing.Turn(1, start, end, ends).background_rate > 0
    assert timing.Turn(1, end, end + 1, ends).background_rate == 0


def test_a_busy_thread_s_error_is_raised():
    has_run = threading.Event()
    with pytest.raises(ZeroDivisionError):
        with timing.busy_thread(lambda: has_run.set() or 1 / 0, time.time):
            has_run.wait()


@pytest.mark.parametrize(
    ("scaling", "scale"),
    [("x / 255", lambda x: x / 255), ("x / 127.5 - 1", lambda x: x / 127.5 - 1)],
)
def test_a_scaled_workload_has_the_same_frames_as_floats(scaling, scale):
    plain = Workload("noise").example()
    scaled = Workload("noise", scaling=scaling).example()
    assert scaled.observation.dtype == np.float32
    assert np.array_equal(scaled.observation, scale(plain.observation.astype(np.float32)))


def test_an_array_is_played_once_as_it_is(tmp_path):
    frames = np.asfortranarray(np.arange(12 * 6).reshape(12, 2, 3), ">u2")
    np.save(tmp_path / "clip.npy", frames)
    clip = clips.prepare(tmp_path / "clip.npy", (8, 8), 1000, tmp_path / "unused.npy")
    steps = list(clip.workload.steps(1000))
    assert clip.steps == 12 and [step.step_type for step in steps] == [FIRST, *[MID] * 10, LAST]
    assert np.array_equal([step.observation for step in steps], frames)
    assert steps[0].observation.dtype == np.uint16 and steps[0].observation.flags.c_contiguous


def test_a_video_is_resized(tmp_path):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "red.mp4"), "w") as video:
        stream = video.add_stream("mpeg4", width=64, height=48)
        red = av.VideoFrame.from_ndarray(np.full((48, 64, 3), (200, 0, 0), np.uint8), "rgb24")
        for frame in [red] * 12 + [None]:
            video.mux(stream.encode(frame))
    clip = clips.prepare(tmp_path / "red.mp4", (10, 20), 1000, tmp_path / "decoded.npy")
    frames = np.array([step.observation for step in clip.workload.steps(1000)])
    assert frames.shape == (12, 10, 20, 3) and np.allclose(frames, (200, 0, 0), atol=8)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("absent.npy", None),
        ("empty.npy", b""),
        ("text.npy", b"no array is in here"),
        ("text.mp4", b"no video is in here"),
        ("empty.mp4", b""),
        ("pickled.npy", np.full((20, 2), None)),
        ("words.npy", np.full((20, 2), "a")),
        ("flat.npy", np.zeros(20)),
        ("short.npy", np.zeros((2, 8, 8))),
    ],
)
def test_a_bad_clip_gets_one_line_before_anything_runs(tmp_path, capsys, name, content):
    if name.endswith(".mp4"):
        pytest.importorskip("av")
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    elif content is not None:
        np.save(tmp_path / name, content)
    assert main(["bench", f"--clip={tmp_path / name}", f"--output={tmp_path}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line


def test_png_is_a_yardstick_only_for_what_it_holds_exactly():
    image = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    assert mean_png_bytes([image]) == mean_png_bytes([np.moveaxis(image, -1, 0)]) > image.nbytes
    assert mean_png_bytes([image[..., 0].astype(np.int32)]) is None


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("walker_walk", (84, 84, 9)),
        ("crafter", (64, 64, 3)),
        ("health_gathering", (72, 96, 3)),
        (PALETTED, (120, 160, 3)),
    ],
)
def test_a_simulator_is_recorded_and_leaves_no_other_file(tmp_path, monkeypatch, name, shape):
    if not Report().has(SIMULATORS[name].package, name):
        pytest.skip("needs the bench extra")
    monkeypatch.chdir(tmp_path)
    Options(Path("frames")).case(name, 1)
    first, second = (step.observation for step in Workload(name, tmp_path / "frames").steps(2))
    assert first.shape == shape and first.any() and (first != second).any()
    assert [path.name for path in tmp_path.iterdir()] == ["frames"]


def test_a_cached_recording_needs_no_simulator_and_stacks_either_way(tmp_path, monkeypatch):
    for simulator in SIMULATORS.values():
        monkeypatch.setitem(sys.modules, simulator.package, None)
    frames = np.random.default_rng(0).integers(256, size=(300, 4, 5, 3), dtype=np.uint8)
    Recording("walker_walk", tmp_path).write_part(0, iter([episode_of(frames)]), 300)
    cases = colour.colour_cases(Options(tmp_path, scale=0), Report())
    last, first = (list(case.workload.steps(3))[-1].observation for case in cases)
    assert np.array_equal(last, np.dstack(frames[:3]))
    assert np.array_equal(first, np.moveaxis(last, -1, 0))


@pytest.mark.parametrize("mode", [trials.TRACED, trials.EAGER, trials.PREFETCHED, trials.BUSY])
def test_a_buffer_that_gives_wrong_frames_is_found_out(briefly, recordings, monkeypatch, mode):
    def off_by_one(peer, element):
        return element[0].action.numpy()[:, 0], element[0].observation.numpy() ^ np.uint8(1)

    monkeypatch.setattr(peers.Ours, "unpack", off_by_one)
    options = Options(recordings, scale=0)
    with pytest.raises(ReplayError, match="replay_tf sampled something that was not added"):
        trials.measure_speed([peers.OURS], options.case("noise", 20), options, [mode])


@pytest.mark.parametrize("flag", ["--output=~nobody_here/x", "--recordings=ram://frames"])
def test_a_folder_that_cannot_work_gets_one_line(flag, capsys):
    assert main(["bench", flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert flag.partition("=")[2] in line


def test_a_missed_target_says_so():
    report = Report()
    report.at_most("small", 2, 1)
    report.at_least("large", 2, 1)
    assert [target["result"] for target in report.targets] == ["MISSED", "met"]
