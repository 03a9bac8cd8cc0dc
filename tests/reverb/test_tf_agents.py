"""TF-Agents' own tests and examples, from its installed package, on the stand-in."""

import importlib
import time
import unittest
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from absl import flags

from tests.helpers import run_python

pytestmark = pytest.mark.tf_agents
BRIEF = {"num_iterations": 20, "initial_collect_steps": 100, "eval_interval": 0, "batch_size": 40}
ROLLOUT = 64


def in_a_new_process(function, *arguments):
    code = f"""
        import replay_tf.reverb; replay_tf.reverb.install()
        import sys
        from {__name__} import {function.__name__} as run
        run(*sys.argv[1:])
        assert "reverb.libpybind" not in sys.modules
    """
    return run_python(code, *arguments)


def run_tests(*names):
    (processor,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        processor, [tf.config.LogicalDeviceConfiguration()] * 4
    )
    flags.FLAGS.mark_as_parsed()
    for name in names:
        module = importlib.import_module(f"tf_agents.{name}")
        # Four of them call `int` on an array of one number, which NumPy no longer allows.
        module.int = lambda array: int(np.asarray(array).item())
        result = unittest.TextTestRunner().run(
            unittest.defaultTestLoader.loadTestsFromModule(module)
        )
        assert result.wasSuccessful()
        # Each of TensorFlow's test classes has a `test_session`, which is no test.
        assert all(case.id().endswith(".test_session") for case, _ in result.skipped)
        print(result.testsRun - len(result.skipped))


def test_the_tests_in_the_wheel_pass():
    names = "reverb_replay_buffer_test", "reverb_utils_test"
    names = [f"replay_buffers.{name}" for name in names]
    assert in_a_new_process(run_tests, *names).split() == ["30", "23"]


def example(name):
    """They all define the same flags."""
    module = importlib.import_module(f"tf_agents.examples.{name}")
    for flag in list(flags.FLAGS.get_flags_for_module(module)):
        delattr(flags.FLAGS, flag.name)
    return module


def run_off_policy(folder):
    import reverb
    from tf_agents.train import learner

    losses, sizes = [], []
    run, stop = learner.Learner.run, reverb.Server.stop

    def noting_the_loss(self, *arguments, **keywords):
        losses.append(float(run(self, *arguments, **keywords).loss))

    def noting_the_size(self):
        sizes.append(self.localhost_client().server_info()["uniform_table"].current_size)
        stop(self)

    learner.Learner.run, reverb.Server.stop = noting_the_loss, noting_the_size
    example("dqn.dqn_train_eval").train_eval(f"{folder}/dqn", **BRIEF)
    example("dqn.dqn_train_eval_rnn").train_eval(f"{folder}/rnn", "CartPole-v0", 5, **BRIEF)
    sac, strategy = example("sac.haarnoja18.sac_train_eval"), tf.distribute.get_strategy()
    small = {"actor_fc_layers": (16,), "critic_joint_fc_layers": (16,), **BRIEF}
    for _ in range(2):
        sac.train_eval(
            f"{folder}/sac", strategy, "Pendulum-v1", replay_buffer_save_interval=10, **small
        )
    assert len(set(losses)) == 4 * 20 and np.isfinite(losses).all()
    assert sizes[2:] == [119, 2 * 119]
    assert len(list(Path(folder, "sac").rglob("server.replay"))) == 1


def test_the_off_policy_examples_train_and_sac_resumes_its_table(tmp_path):
    in_a_new_process(run_off_policy, tmp_path)


def run_ppo(folder):
    from tf_agents.agents.ppo.ppo_agent import PPOAgent
    from tf_agents.train.ppo_learner import PPOLearner

    ppo = example("ppo.schulman17.train_eval_lib")
    collected, seen, iterations = [], {"train": [], "normalize": []}, []
    observe, run = ppo.ReverbFixedLengthSequenceObserver.__call__, PPOLearner.run
    train, normalize = PPOAgent._train, PPOAgent.update_observation_normalizer

    def observing(self, step):
        if len(iterations) == 2 and not collected:
            time.sleep(2.5)  # The readers that are ahead time out, and begin again.
        collected.append(tuple(step.observation))
        observe(self, step)

    def note(name, observations):
        tf.numpy_function(
            lambda rows: seen[name].extend(map(tuple, rows.reshape(-1, 3))), [observations], []
        )

    def training(self, experience, weights):
        note("train", experience.observation)
        return train(self, experience, weights)

    def normalizing(self, observations):
        note("normalize", observations)
        return normalize(self, observations)

    def running(self):
        iterations.append(float(run(self).loss))
        assert seen["normalize"] == collected[:ROLLOUT]
        assert sorted(seen["train"]) == sorted(collected[:ROLLOUT] * 3)
        for steps in (collected, *seen.values()):
            steps.clear()

    ppo.ReverbFixedLengthSequenceObserver.__call__, PPOLearner.run = observing, running
    PPOAgent._train, PPOAgent.update_observation_normalizer = training, normalizing
    sizes = {"collect_sequence_length": ROLLOUT, "minibatch_size": 16, "num_epochs": 3}
    ppo.train_eval(folder, "Pendulum-v1", num_iterations=12, eval_interval=0, **sizes)
    assert len(iterations) == 12 and np.isfinite(iterations).all()


def test_every_ppo_iteration_trains_on_the_rollout_that_it_has_just_collected(tmp_path):
    in_a_new_process(run_ppo, tmp_path)


def test_an_observer_s_real_frames_come_back_exactly_and_are_stored_once(seaquest, monkeypatch):
    from tf_agents.replay_buffers import reverb_replay_buffer, reverb_utils
    from tf_agents.trajectories import Trajectory

    from replay_tf import reverb
    from replay_tf.benchmarks.peers import tf_agents_spec
    from tests.helpers import assert_same
    from tests.reverb.parts import frame_store, served, table

    monkeypatch.setitem(vars(reverb_replay_buffer), "reverb", reverb)
    server, client = served(*(table(name, max_size=2000) for name in ("pairs", "long", "episodes")))
    observers = [
        reverb_utils.ReverbAddTrajectoryObserver(client, ["pairs"], 2),
        reverb_utils.ReverbAddTrajectoryObserver(client, "long", 9, stride_length=4),
        reverb_utils.ReverbAddEpisodeObserver(client, "episodes", 5000),
    ]
    for number, step in enumerate(seaquest):
        for observer in observers:
            observer(Trajectory(*step._replace(action=np.int64(number))))
    screens = np.stack([step.observation for step in seaquest])
    distinct = {plane.tobytes() for stack in screens for plane in np.moveaxis(stack, -1, 0)}
    assert len(frame_store(server)) <= len(distinct) + len(observers) * len(seaquest)
    for name, length, batch in (("pairs", 2, 40), ("long", 9, 3), ("episodes", None, 1)):
        spec = tf_agents_spec(seaquest[0])
        buffer = reverb_replay_buffer.ReverbReplayBuffer(spec, name, length, local_server=server)
        for steps, _ in buffer.as_dataset(batch).take(3):
            assert_same(steps.observation, screens[steps.action])
            assert (np.diff(steps.action) == 1).all()


def test_a_variable_container_carries_weights(monkeypatch):
    from tf_agents.experimental.distributed import reverb_variable_container as module

    from replay_tf import reverb
    from tests.helpers import assert_same
    from tests.reverb.parts import served, table

    monkeypatch.setitem(vars(module), "reverb", reverb)
    sent, kept = (
        {"step": tf.Variable(seed), "layers": [tf.Variable(tf.random.normal((3, 3, 32, 32)))]}
        for seed in (1, 2)
    )
    signature = tf.nest.map_structure(lambda one: tf.TensorSpec(one.shape, one.dtype), sent)
    _, client = served(table("variables", max_size=1, signature=signature))
    container = module.ReverbVariableContainer(client.server_address)
    for wrap in (lambda plain: plain, tf.function):
        sent["layers"][0].assign_add(tf.ones((3, 3, 32, 32)))
        wrap(container.push)(sent)
        wrap(container.update)(kept)
        assert_same(*(tf.nest.map_structure(lambda x: x.numpy(), one) for one in (kept, sent)))
        with pytest.raises(tf.errors.InvalidArgumentError, match="signature"):
            wrap(container.push)([sent["step"]])
