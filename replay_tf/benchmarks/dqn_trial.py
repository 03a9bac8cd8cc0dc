"""One DQN agent that is trained from two buffers in turn, each with a collector thread."""

import time
from collections.abc import Iterator

import tensorflow as tf
from tf_agents.agents.dqn.dqn_agent import DqnAgent
from tf_agents.specs import BoundedTensorSpec
from tf_agents.trajectories.time_step import time_step_spec

from replay_tf.benchmarks.contention import BusyThread
from replay_tf.benchmarks.measuring import call_repeatedly, interleaved
from replay_tf.benchmarks.peers import PEERS, Peer
from replay_tf.benchmarks.recordings import COLUMNS, play_episode
from replay_tf.benchmarks.roster import TF_HASHED, TF_UNIFORM
from replay_tf.benchmarks.workloads import Workload
from replay_tf.core.spec.trajectories import Trajectory
from replay_tf.training import settings
from replay_tf.training.atari import Atari
from replay_tf.training.networks import EpsilonGreedy, QNetwork, make_network

_BATCH, _EPSILON = 32, 0.1


def train_in_turns(
    game: str, folder: str, steps: int, repeats: int, budget: float
) -> dict[str, dict[str, list[float]]]:
    """For each buffer, the updates and the collector's steps a second in every turn."""
    workload, environment = Workload.in_folder(game, folder), Atari(game)
    actions = int(environment.action_space.n)
    network = make_network(environment, settings.Network())
    agent = _agent(network, make_network(environment, settings.Network()), actions)
    trainings = {}
    for name in (TF_HASHED, TF_UNIFORM):
        peer = PEERS[name](workload.example(), steps)
        for step in workload.steps(steps):
            peer.add(peer.prepared(step, None))
        policy = EpsilonGreedy(network, actions, seed=0, epsilon=_EPSILON)
        trainings[name] = _Training(agent, peer, _play(Atari(game), policy))
    times = interleaved(trainings, repeats, budget)
    return {
        name: {
            "updates/s": [1e6 / each for each in times[name]],
            "collector steps/s": training.collector_rates,
        }
        for name, training in trainings.items()
    }


class _Training:
    """The tutorials' loop: a Python call for each traced update, from a prefetched dataset."""

    def __init__(self, agent: DqnAgent, peer: Peer, steps: Iterator[Trajectory]) -> None:
        def update(iterator: tf.data.Iterator) -> tf.Tensor:
            experience, _ = next(iterator)
            return agent.train(experience).loss

        def collect() -> None:
            peer.add(peer.prepared(next(steps), None))

        self._dataset = peer.tutorial_dataset(_BATCH)
        self._update = tf.function(update, autograph=False)
        self._collector = BusyThread(collect)
        self.collector_rates: list[float] = []
        # The first calls trace and compile.
        collect()
        self._update(iter(self._dataset))

    def turn(self, budget: float) -> float:
        """Microseconds an update, by the caller's clock, since a user waits for the GIL too."""
        iterator = iter(self._dataset)
        with self._collector.running():
            start = time.time()
            each = call_repeatedly(lambda: self._update(iterator).numpy(), budget)
            end = time.time()
        self.collector_rates.append(self._collector.rate(start, end))
        return each


def _agent(network: QNetwork, target_network: QNetwork, actions: int) -> DqnAgent:
    options = settings.Agent()
    optimizer = tf.keras.optimizers.Adam(
        options.learning_rate, epsilon=options.adam_epsilon, jit_compile=False
    )
    return DqnAgent(
        time_step_spec(network.input_tensor_spec),
        BoundedTensorSpec((), tf.int64, 0, actions - 1),
        network,
        optimizer,
        target_q_network=target_network,
        gamma=options.gamma,
        target_update_period=options.target_update_period,
    )


def _play(environment: Atari, policy: EpsilonGreedy) -> Iterator[Trajectory]:
    """The steps that a TF-Agents driver would write, without end."""
    while True:
        for observation, values in play_episode(environment, policy):
            columns = {name: dtype(value) for (name, dtype), value in zip(COLUMNS.items(), values)}
            yield Trajectory(observation=observation, policy_info=(), **columns)
