"""Workers that get a copy of a buffer, as a PyTorch `DataLoader`'s do, draw their own batches."""

import json
import pickle
from multiprocessing.reduction import ForkingPickler

from replay_tf import ReplayBuffer
from tests.helpers import HAS_TF_AGENTS, INT, run_python


def test_each_forked_worker_draws_its_own_batches_and_a_seed_repeats_them():
    code = """
        import json, multiprocessing, sys
        import numpy as np
        import replay_tf

        def new(kind, seed):
            buffer = getattr(replay_tf, kind)(replay_tf.ArraySpec((), "int32"), 99, seed=seed)
            for number in range(99):
                buffer.add_batch([number])
            return buffer

        def draw(buffer):
            is_drop_in = hasattr(buffer, "get_next")
            return (buffer.get_next(9) if is_drop_in else buffer.sample(9)[0]).tolist()

        def two_epochs_of_three_workers(buffer):
            fork, batches = multiprocessing.get_context("fork"), []
            for _ in range(6):
                ours, theirs = fork.Pipe()
                (worker := fork.Process(target=lambda: theirs.send(draw(buffer)))).start()
                assert ours.poll(60)
                batches.append(ours.recv())
                worker.join()
            return [*batches, draw(buffer)]

        def run(kind, seed):
            np.random.seed(0)
            return two_epochs_of_three_workers(new(kind, seed))

        draw(new("ReplayBuffer", 0))
        for kind in sys.argv[1:]:
            print(json.dumps([draw(new(kind, 1)), *(run(kind, seed) for seed in (1, 1, None))]))
    """
    kinds = ["ReplayBuffer", *["PyHashedReplayBuffer"] * HAS_TF_AGENTS]
    for _, line in zip(kinds, run_python(code, *kinds).splitlines(), strict=True):
        without_workers, seeded, again, unseeded = json.loads(line)
        assert len({*map(tuple, seeded + unseeded)}) == 14
        assert seeded == again and seeded[-1] == without_workers


def test_so_does_each_worker_that_multiprocessing_sends_a_buffer_to():
    def draws():
        buffer = ReplayBuffer(INT, 99, seed=0)
        buffer.extend(range(99))
        copies = [pickle.loads(ForkingPickler.dumps(buffer)) for _ in range(3)]
        return [tuple(one.sample(9)[0]) for one in (*copies, buffer)]

    assert len(set(draws())) == 4 and draws() == draws()
