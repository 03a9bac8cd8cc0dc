"""The suite on TF-Agents' DQN, which trains on Pong while a collector thread plays and adds."""

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from replay_tf import Trajectory
from replay_tf.benchmarks import timing
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.peers import PEERS, TF_HASHED, TF_UNIFORM, Peer, available
from replay_tf.benchmarks.recordings import play_episode
from replay_tf.benchmarks.report import Options, Report, Table
from replay_tf.benchmarks.trials import SPEED_STEPS
from replay_tf.benchmarks.workloads import Case
from replay_tf.core.tf_agents_import import prefer_keras_2
from replay_tf.training import settings
from replay_tf.training.atari import Atari

if TYPE_CHECKING:
    from tf_agents.agents import DqnAgent

_TURNS, _TURN_MILLISECONDS = 15, 3_000
_BATCH, _EPSILON = 32, 0.1


def dqn(options: Options, report: Report) -> None:
    """Measures updates a second with the drop-in, and with the buffer that it replaces."""
    if not available([TF_UNIFORM], options, report):
        return
    case = options.case("pong", options.scaled(SPEED_STEPS))
    turns = options.scaled(_TURNS, least=1)
    seconds = options.scaled(_TURN_MILLISECONDS, least=100) / 1000
    rows = isolated(_training_trial, case, turns, seconds)
    report.tables["DQN on Pong beside a collector thread"] = rows
    report.at_least(f"DQN: updates a second over {TF_UNIFORM}'s", rows["ratio"]["updates/s"], 1)


def _training_trial(case: Case, turns: int, seconds: float) -> Table:
    """Trains one agent from each buffer in turn."""
    prefer_keras_2()
    import tensorflow as tf
    from tf_agents.agents import DqnAgent
    from tf_agents.specs import BoundedTensorSpec
    from tf_agents.trajectories.time_step import time_step_spec

    from replay_tf.training.networks import EpsilonGreedy, make_network

    environment = Atari(case.workload.name)
    actions = int(environment.action_space.n)
    network = make_network(environment, settings.Network())
    defaults = settings.Agent()
    agent = DqnAgent(
        time_step_spec(network.input_tensor_spec),
        BoundedTensorSpec((), tf.int64, 0, actions - 1),
        network,
        tf.keras.optimizers.Adam(
            defaults.learning_rate, epsilon=defaults.adam_epsilon, jit_compile=False
        ),
        target_q_network=make_network(environment, settings.Network()),
        gamma=defaults.gamma,
        target_update_period=defaults.target_update_period,
    )
    timers = {}
    for name in (TF_HASHED, TF_UNIFORM):
        peer = PEERS[name](case.workload.example(), case.steps)
        # The steps keep their own actions, which the agent must be able to take.
        for step in case.workload.steps(case.steps):
            peer.add(peer.prepare(step))
        policy = EpsilonGreedy(network, actions, seed=0, epsilon=_EPSILON)
        timers[name] = _training_loop(agent, peer, _play(Atari(case.workload.name), policy))
    timings = timing.in_turns(timers, turns, seconds)
    rows = {
        name: {"updates/s": 1e6 / own.median, "collector steps/s": own.background_rate}
        for name, own in timings.items()
    }
    ours, theirs = timings[TF_HASHED], timings[TF_UNIFORM]
    collector_lead = timing.median_ratio(ours.background_rates, theirs.background_rates)
    return rows | {"ratio": {"updates/s": theirs.over(ours), "collector steps/s": collector_lead}}


def _training_loop(agent: "DqnAgent", peer: Peer, steps: Iterator[Trajectory]) -> timing.Timer:
    """Returns a timer of the tutorials' loop, which makes a Python call for each traced update."""
    import tensorflow as tf

    @tf.function(autograph=False)
    def update(iterator: tf.data.Iterator) -> tf.Tensor:
        experience, _ = next(iterator)
        return agent.train(experience).loss

    def collect() -> None:
        peer.add(peer.prepare(next(steps)))

    def take_turn(seconds: float) -> timing.Turn:
        iterator = iter(dataset)
        # This uses the caller's clock, since a user waits for the GIL too.
        with timing.busy_thread(collect, time.perf_counter) as collected_at:
            turn = timing.call_repeatedly(lambda: update(iterator).numpy(), seconds)
        return turn._replace(background_times=collected_at)

    dataset = peer.parallel_dataset(_BATCH)
    # The first calls trace and compile.
    collect()
    update(iter(dataset))
    return take_turn


def _play(environment: Atari, policy: Callable[..., int]) -> Iterator[Trajectory]:
    while True:
        yield from play_episode(environment, policy)
