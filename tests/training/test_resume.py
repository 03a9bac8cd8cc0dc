"""A run that resumes from disk must do exactly what the one that stayed in memory does."""

import shutil
import threading

import numpy as np
import pytest

from replay_tf import NStep, SnapshotError
from replay_tf.core.sampling.views.windows import Step
from replay_tf.training.config_files import load_settings
from tests.helpers import FIRST, MID, assert_same, everything

pytestmark = pytest.mark.tf_agents

# Every schedule is part of the way along at the stop, as is the target network's period.
STOP, END = 300, 500
BINDINGS = [
    "network.dense=(16,)",
    "agent.target_update_period=37",
    "agent.exploration_steps=300",
    "agent.learning_rate_updates=300",
    "replay.capacity=250",
    "replay.beta_steps=600",
    "train.warmup_steps=100",
    "train.batch_size=8",
    "train.evaluation_episodes=2",
]


def new_run(root, steps, *bindings):
    from replay_tf.training.run import Run

    settings = load_settings("dqn_cartpole", [*BINDINGS, *bindings, f"train.steps={steps}"])
    return Run(settings, str(root))


def state_of(run):
    """Drawing from the buffer shows its generator, its priorities and beta."""
    agent = run._dqn.agent
    variables = {
        "network": agent._q_network.variables,
        "target network": agent._target_q_network.variables,
        "optimizer": agent._optimizer.variables,
        "counters": [run._dqn.updates, agent._update_target._counter],
    }
    return {
        **{name: [one.numpy() for one in group] for name, group in variables.items()},
        "schedules": [run._steps, run._epsilon(), run._beta()],
        "scores": np.array(run._scores),
        "keys": run.buffer.starts(),
        "steps": everything(run.buffer),
        "chances": run.buffer.get(run.buffer.starts(), Step())[1].probabilities,
        "draw": run.buffer.sample(64, run._dqn.view),
    }


@pytest.mark.parametrize("prioritized", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_resumed_run_goes_on_as_if_it_had_stayed_in_memory(tmp_path, prioritized):
    import tensorflow as tf

    sampler = f"replay.prioritized={prioritized}"
    kept = new_run(tmp_path / "kept", STOP, sampler)
    assert kept.train(threading.Event()).updates == 100
    shutil.copytree(tmp_path / "kept", tmp_path / "moved")
    resumed = new_run(tmp_path / "moved", END, sampler)
    at_the_stop = state_of(kept)
    assert_same(state_of(resumed), at_the_stop)
    assert (len(np.unique(at_the_stop["chances"])) > 1) == prioritized

    # Going on would also show any state that the list above has missed.
    kept._settings.train.steps, kept._summaries = END, tf.summary.create_noop_writer()
    ours, theirs = (run.train(threading.Event()) for run in (resumed, kept))
    assert (ours.resumed_at, ours.steps, ours.updates) == (STOP, END, 200)
    assert ours.evaluation_scores == theirs.evaluation_scores
    assert_same(state_of(resumed), state_of(kept))

    # The game that the stop broke off is not joined to the next.
    steps, keys = everything(resumed.buffer), resumed.buffer.starts()
    (broken_off,) = keys[:-1][(steps.next_step_type[:-1] == MID) & (steps.step_type[1:] == FIRST)]
    assert broken_off not in resumed.buffer.starts(NStep(5, 0.99))


def test_a_checkpoint_that_holds_no_scores_resumes(tmp_path):
    import tensorflow as tf

    run = new_run(tmp_path, STOP)
    older = tf.train.Checkpoint(
        agent=run._dqn.agent, replay=run.buffer, steps=tf.Variable(7, dtype=tf.int64)
    )
    tf.train.CheckpointManager(older, str(tmp_path / "checkpoints"), 2).save(7)
    outcome = new_run(tmp_path, 8).train(threading.Event())
    assert (outcome.resumed_at, outcome.steps, outcome.recent_scores) == (7, 8, [])


@pytest.mark.parametrize("damaged", [b"", b"\0\0", b'model_checkpoint_path: "ckpt-99"'])
def test_a_run_whose_checkpoint_cannot_be_found_does_not_start_over(tmp_path, damaged):
    """Starting over would in time delete the checkpoints that are still there."""
    new_run(tmp_path, 8).train(threading.Event())
    (tmp_path / "checkpoints" / "checkpoint").write_bytes(damaged)
    with pytest.raises(SnapshotError, match="cannot resume"):
        new_run(tmp_path, 16)
    (tmp_path / "checkpoints" / "checkpoint").write_text('model_checkpoint_path: "ckpt-8"')
    assert new_run(tmp_path, 16).train(threading.Event()).resumed_at == 8
