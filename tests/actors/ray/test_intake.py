import numpy as np
import pytest

from replay_tf import ClosedError, NStep, ReplayBuffer, ReplayError
from replay_tf.actors.chunks import ChunkEncoder
from replay_tf.actors.ray.intake import Intake
from tests.helpers import INT, STACK, assert_same, check, everything, sliding, step, trajectory_spec


class Connection:
    def __init__(self, intake, buffer, stream=0):
        self.intake, self.stream, self.number = intake, stream, -1
        self.options = buffer._core.options
        self.encoder = ChunkEncoder(self.options)
        self.token, _ = intake.connect(stream)

    def write(self, steps):
        for one in steps:
            self.encoder.add(self.options.layout.nest.flatten(one))
        self.number += 1
        return self.intake.write(self.stream, self.token, self.number, self.encoder.take())


@pytest.mark.parametrize("seed", range(4))
def test_steps_and_cuts_are_stored_in_their_order_of_arrival(seed):
    random = np.random.default_rng(seed)
    buffer, direct = (ReplayBuffer(trajectory_spec(STACK), 999, num_streams=2) for _ in range(2))
    intake = Intake(buffer._core, holds_steps=True)
    connections = [Connection(intake, buffer, stream) for stream in range(2)]
    queue, arrived = [], 0  # The queue has (stream, step), with None for a cut.

    def admit_directly(count):
        while queue and (count or queue[0][1] is None):
            stream, one = queue.pop(0)
            if one is None:
                direct._core.cut(stream)
            else:
                direct.add_batch(one, stream=stream)
                count -= 1

    for _ in range(80):
        stream, count, choice = int(random.integers(2)), int(random.integers(1, 9)), random.random()
        if choice < 0.15:
            connections[stream] = Connection(intake, buffer, stream)
            queue.append((stream, None))
        elif choice < 0.6:
            steps = [step(sliding(arrived + t)) for t in range(count)]
            arrived += count
            assert connections[stream].write(steps)[1:] == (arrived, len(direct))
            queue += [(stream, one) for one in steps]
        else:
            expected = min(count - 1, arrived - len(direct))
            assert intake.admit(count - 1) == expected
            admit_directly(expected)
        assert len(buffer) == len(direct) == arrived - intake.waiting
    intake.stop_holding()
    admit_directly(arrived)
    for view in (None, NStep(3, 1)):
        assert_same(everything(buffer, view), everything(direct, view))
    assert connections[0].write([step(sliding(0))])[1:] == (arrived + 1, arrived + 1)
    check(buffer)


def test_a_chunk_that_is_not_the_next_of_its_connection_is_not_taken():
    buffer = ReplayBuffer(INT, 9)
    first = Connection(Intake(buffer._core, holds_steps=False), buffer)
    before = first.write([1])
    first.number += 1  # One has gone missing.
    assert first.write([3]) is None
    first.intake = restarted = Intake(buffer._core, holds_steps=False)
    assert first.write([4]) is None
    second = Connection(restarted, buffer)
    assert isinstance(first.write([5]), ClosedError)
    assert isinstance(restarted.write(0, second.token, 0, b"no chunk"), ReplayError)
    assert second.write([6]).intake_id != before.intake_id
    assert everything(buffer).tolist() == [1, 6]
