"""The suite on the stand-in and Reverb with a server, a writer and a learner as three processes."""

import collections
import contextlib
import functools
import math
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean
from typing import Any, NamedTuple

from replay_tf import ReplayError
from replay_tf.benchmarks import roles, timing
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.peers import REVERB, STAND_IN, available
from replay_tf.benchmarks.report import Options, Report, Row
from replay_tf.benchmarks.timing import Timing, Turn
from replay_tf.benchmarks.trials import BATCHES, TABLE_STEPS
from replay_tf.benchmarks.workloads import Case

# The titles of the tables, and then of two columns.
_MAIN = "Across processes"
_PROCESS_SIZES = "Resident MB of each process"
_WAYS = "Batches a second of each way to read"
_WRITER_RATES = "The writer's steps a second beside the learner"
_LEADS = "Across processes: the stand-in's lead over Reverb"
_WRITE, _MEMORY = "steps written/s", "server B/step"

_LEAST_LEADS = {_WRITE: 1, _MEMORY: 10}
_LEAST_SAMPLING_LEAD = 2
_WARM_UP_STEPS = 5_000
_BLOCK_STEPS = 5_000  # The writers take turns to write so many.
_MOST_TURNS, _TURN_SECONDS = 5, 0.8
_CHOOSING_TURNS, _CHOOSING_SECONDS = 2, 0.5  # These choose the way to read that is then timed.
_STEADY_RATE = 1_000  # The writer's steps a second beside the learner; about an Atari actor's.
_MOST_STEPS_A_TURN = 5_000  # So many are recorded for that, which is several times what it uses.

_role: roles.Role  # In a worker process, it is what that process does.


class _Process:
    """A fresh process that plays a role. It ends with `close`."""

    def __init__(self, role: type[roles.Role], name: str, case: Case) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._pool.submit(_take_role, role, name, case)

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the role, on the main thread of its process."""
        self._started.result()
        return self._pool.submit(_call_role, method, *arguments).result()

    def close(self) -> None:
        self._pool.shutdown()


def _take_role(role: type[roles.Role], name: str, case: Case) -> None:
    global _role
    _role = role(name, case)


def _call_role(method: str, *arguments: object) -> object:
    return getattr(_role, method)(*arguments)


class _Program(NamedTuple):
    """The three processes of one library."""

    server: _Process
    writer: _Process
    learner: _Process

    def start_server(self, capacity: int) -> None:
        port = self.server.call("serve", capacity)
        self.writer.call("connect", port)
        self.learner.call("connect", port)


class _Findings:
    """One game's row of each table, by the table's title."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = collections.defaultdict(dict)

    def add(self, table: str, name: str, column: str, value: float) -> None:
        self.rows[f"{table}: {name}"][column] = value

    def add_megabytes(self, name: str, process: str, resident_bytes: int) -> None:
        self.add(_PROCESS_SIZES, name, process, resident_bytes / 1e6)

    def add_rates(self, what: str, timings: dict[str, Timing]) -> None:
        """Adds how often each library did something in a second, and the stand-in's lead."""
        for name, own in timings.items():
            self.add(_MAIN, name, what, 1e6 / own.median)
        if REVERB in timings:
            self.rows[_LEADS][what] = timings[REVERB].over(timings[STAND_IN])


def processes(options: Options, report: Report) -> None:
    """Measures writing, sampling and memory on each game, with both libraries taking turns."""
    names = available([STAND_IN, REVERB], options, report)
    if not names:
        return
    capacity, turns = options.scaled(TABLE_STEPS), min(options.turns, _MOST_TURNS)
    steady_steps = turns * len(BATCHES) * _MOST_STEPS_A_TURN
    for game in options.games:
        case = options.case(game, capacity + steady_steps)
        tables = isolated(_trial, names, case, capacity, turns, loopback_only=REVERB in names)
        for title in sorted(tables):
            report.row(title, game, tables[title])
    for title in tables:
        means = report.add_means(title)
        if title == _LEADS:
            for what, lead in means.items():
                least = _LEAST_LEADS.get(what, _LEAST_SAMPLING_LEAD)
                report.at_least(f"across processes: {what}, lead over Reverb", lead, least)


def _trial(names: list[str], case: Case, capacity: int, turns: int) -> dict[str, Row]:
    """Returns one game's row of each table, by the table's title."""
    findings = _Findings()
    with contextlib.ExitStack() as stack:
        programs = {name: stack.enter_context(_program(name, case)) for name in names}
        _fill(programs, capacity, findings)
        for batch in BATCHES:
            _sample(programs, batch, turns, findings)
        for name, program in programs.items():
            findings.add_megabytes(name, "writer", program.writer.call("resident_bytes"))
    return findings.rows


@contextlib.contextmanager
def _program(name: str, case: Case) -> Iterator[_Program]:
    with (
        contextlib.closing(_Process(roles.Server, name, case)) as server,
        contextlib.closing(_Process(roles.Writer, name, case)) as writer,
        contextlib.closing(_Process(roles.Learner, name, case)) as learner,
    ):
        yield _Program(server, writer, learner)


def _fill(programs: dict[str, _Program], capacity: int, findings: _Findings) -> None:
    """Fills a table of each library, and measures the writing and what its server grows by."""
    before = {}
    for name, program in programs.items():
        # This server stays, so that the one that is measured reuses none of its memory.
        program.start_server(_WARM_UP_STEPS)
        program.writer.call("write", min(capacity, _WARM_UP_STEPS))
        program.learner.call("warm_up")
        before[name] = program.server.call("resident_bytes")
        program.start_server(capacity)

    blocks = math.ceil(capacity / _BLOCK_STEPS)
    block_steps = capacity // blocks
    timers = {
        name: functools.partial(_write_block, program, block_steps)
        for name, program in programs.items()
    }
    timings = timing.in_turns(timers, blocks)
    # The mean counts a library's rare long pauses, which a median would hide.
    findings.add_rates(_WRITE, {name: Timing([fmean(timings[name].times)]) for name in timings})

    step_bytes = {}
    for name, program in programs.items():
        program.learner.call("warm_up")
        after = program.server.call("resident_bytes")
        # A tiny run can come out below 0.
        step_bytes[name] = max((after - before[name]) / (blocks * block_steps), 1)
        findings.add(_MAIN, name, _MEMORY, step_bytes[name])
        findings.add_megabytes(name, "server", after)
    if REVERB in programs:
        findings.rows[_LEADS][_MEMORY] = step_bytes[REVERB] / step_bytes[STAND_IN]


def _sample(programs: dict[str, _Program], batch: int, turns: int, findings: _Findings) -> None:
    """Times each library's fastest way to read, alone and beside its writer, and checks it."""
    ways = {name: _fastest_way(name, programs[name], batch, findings) for name in programs}

    def time_in_turns(read: Callable[[_Program, str, float], Turn]) -> dict[str, Timing]:
        timers = {name: functools.partial(read, programs[name], ways[name]) for name in programs}
        return timing.in_turns(timers, turns, _TURN_SECONDS)

    findings.add_rates(f"{batch}x2/s", time_in_turns(_read))
    beside_writer = time_in_turns(_read_beside_writer)
    findings.add_rates(f"{batch}x2/s beside the writer", beside_writer)
    for name, program in programs.items():
        findings.add(_WRITER_RATES, name, f"{batch}x2", beside_writer[name].background_rate)
        digests = program.writer.call("digests")
        is_exact, resident_bytes = program.learner.call("check", ways[name], digests)
        if not is_exact:
            raise ReplayError(f"{name} sampled something that was not written")
        findings.add_megabytes(name, f"learner, {batch}x2", resident_bytes)


def _fastest_way(name: str, program: _Program, batch: int, findings: _Findings) -> str:
    ways = program.learner.call("trace", batch)
    timers = {way: functools.partial(_read, program, way) for way in ways}
    timings = timing.in_turns(timers, _CHOOSING_TURNS, _CHOOSING_SECONDS)
    for way in ways:
        findings.add(_WAYS, name, f"{batch}x2 {way}", 1e6 / timings[way].median)
    return min(ways, key=lambda way: timings[way].median)


def _write_block(program: _Program, steps: int, seconds: float) -> Turn:
    return program.writer.call("write", steps)


def _read(program: _Program, way: str, seconds: float) -> Turn:
    return program.learner.call("read", way, seconds)


def _read_beside_writer(program: _Program, way: str, seconds: float) -> Turn:
    program.writer.call("start_writing", _STEADY_RATE)
    try:
        turn = _read(program, way, seconds)
    finally:
        write_times = program.writer.call("stop_writing")
    return turn._replace(background_times=write_times)
