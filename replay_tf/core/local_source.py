"""What a buffer and a mixture share: drawing batches from buffers in this process."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core.codecs.payloads import ReadsAhead
from replay_tf.core.errors import NotEnoughDataError
from replay_tf.core.interfaces import BatchSource
from replay_tf.core.limiter import Throttle
from replay_tf.core.options import Options, require_prioritized
from replay_tf.core.sampling import draws, priorities, samplers
from replay_tf.core.sampling.members import BATCH, MEMBER, MEMBERS, NEEDS_TABLES, Members
from replay_tf.core.sampling.output_buffers import (
    Allocate,
    OutputBufferPool,
    RecurringOutputBuffers,
)
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.state_gate import StateGate
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.threads.gate import Gate

_Result = TypeVar("_Result")


class Member(Protocol):
    """What a draw needs of each buffer."""

    options: Options
    gate: StateGate
    throttle: Throttle | None
    read_ahead: ReadsAhead | None

    def check_open(self) -> None: ...

    def build_tables(self, plan: BatchPlan) -> None: ...

    def shortage(self, plan: BatchPlan) -> str | None: ...

    def await_batch(self, plan: BatchPlan, count: int, timeout: float) -> float: ...


class Obstacle(NamedTuple):
    """Why a draw failed."""

    cause: int  # As `draws.draw` returns it.
    buffer: int
    items: int  # That buffer's part of the batch.


class LocalSource(BatchSource):
    """Gives batches, and takes priorities, through the kernels that the ops run too. Thread-safe.

    A kernel does all that it can without Python. This class waits, builds tables, calls the user's
    schedules and raises the errors.
    """

    gate: Gate
    has_schedule: bool  # Every batch needs a call of a user's function before it can be built.

    @property
    def buffers(self) -> Sequence[Member]:
        """The buffers that it draws from."""
        raise NotImplementedError

    def _link_buffers(self, is_mixture: bool) -> None:
        """Completes a subclass's constructor."""
        self._output_buffers = RecurringOutputBuffers()
        self._state_gates = [buffer.gate for buffer in self.buffers]
        # Every source takes these in the same order, so that none waits for another in a circle.
        other_gates = sorted({gate for gate in self._state_gates if gate is not self.gate}, key=id)
        # Each of these takes one gate, and then calls its first argument with the others.
        self._take_other_gates = [gate.exclusively for gate in other_gates]
        self.gates = [self.gate, *other_gates]
        self._schedules: dict[int, samplers.Prioritized] = {}
        records = np.zeros(len(self.buffers), MEMBER)
        records["has_share"] = records["share_end"] = 1
        for number, (record, buffer) in enumerate(zip(records, self.buffers)):
            record["gate"] = buffer.gate.memory.address
            record["pace"] = buffer.throttle.address if buffer.throttle else 0
            if isinstance(sampler := buffer.options.sampler, samplers.Prioritized):
                if callable(sampler.beta):
                    self._schedules[number] = sampler
                else:
                    record["beta"] = sampler.beta
        self.has_schedule = bool(self._schedules)
        addresses = np.array([gate.memory.address for gate in self.gates], np.int64)
        owners: list[object] = [gate.memory for gate in self.gates]
        owners += [(buffer.throttle, buffer.read_ahead) for buffer in self.buffers]
        members = Members(addresses, records, np.zeros(1, BATCH), is_mixture)
        self.members = MEMBERS.pack(members, owners)

    def sample(
        self, plan: BatchPlan, count: int, allocate: Allocate | None = None
    ) -> list[np.ndarray]:
        return self.build(plan, self.draw(plan, count), allocate)

    @staticmethod
    def batch_sampler(plan: BatchPlan, count: int) -> Callable[["LocalSource"], list[np.ndarray]]:
        output_buffers = OutputBufferPool()
        return lambda source: source.sample(plan, count, output_buffers)

    def draw(self, plan: BatchPlan, count: int, timeout: float | None = None) -> Selection:
        """Draws the samples of a batch. A `timeout` takes the place of the rate limiters' own."""
        selection, waited = Selection(plan.sample_layout, count), 0.0
        try:
            while obstacle := self.gate.exclusively(self._try_to_draw, plan, selection):
                waited += self._overcome(obstacle, plan, timeout, waited)
        except BaseException:
            self._forget_shares()
            raise
        if self._schedules:
            self.refunding(selection, self._follow_schedules, selection)
        return selection

    def build(
        self, plan: BatchPlan, selection: Selection, allocate: Allocate | None = None
    ) -> list[np.ndarray]:
        """Returns the arrays of a batch that `draw` gave."""
        return self.refunding(selection, plan.build, selection, allocate or self._output_buffers)

    def refunding(
        self, selection: Selection, action: Callable[..., _Result], *arguments: object
    ) -> _Result:
        """Calls `action`. If that fails, the rate limiters take the samples back."""
        try:
            return action(*arguments)
        except BaseException:
            owners = self._owners_of(selection)
            for number, buffer in enumerate(self.buffers):
                if buffer.throttle:
                    own = np.count_nonzero(owners == number)
                    buffer.gate.exclusively(buffer.throttle.refund_samples, own)
                    buffer.throttle.settle()
            raise

    def update_priorities(self, keys: ArrayLike, new_priorities: ArrayLike) -> None:
        require_prioritized(self.is_prioritized, "update_priorities")
        keys = samplers.checked_keys(keys)
        checked = samplers.checked_priorities(new_priorities, len(keys))
        self.gate.exclusively(*self._take_other_gates, self._update_priorities, keys, checked)
        for buffer in self.buffers:
            if buffer.throttle:
                buffer.throttle.settle()

    def read_ahead_address(self) -> int:
        """Returns where the state is of what reads a buffer's files ahead, or 0 without files."""
        return max(buffer.read_ahead.address if buffer.read_ahead else 0 for buffer in self.buffers)

    def _update_priorities(self, keys: np.ndarray, checked: np.ndarray) -> None:
        for gate in self._state_gates:
            gate.show_tables()
        priorities.update(self.members.address, keys, checked)

    def _try_to_draw(self, plan: BatchPlan, selection: Selection) -> Obstacle | None:
        """Call it with this source's own gate held. A mixture overrides it."""
        return self._run_draw(plan, selection)

    def _run_draw(
        self, plan: BatchPlan, selection: Selection, has_fractions: bool = False
    ) -> Obstacle | None:
        """Call it with all the gates held."""
        selection.stores = [gate.show_tables() for gate in self._state_gates]
        addresses = self.members.address, plan.reading.address, selection.address
        if cause := draws.draw(*addresses, selection.count, has_fractions):
            _, blocked, items = self.members.value.batch[0].item()
            return Obstacle(cause, blocked, items)
        return None

    def _overcome(
        self, obstacle: Obstacle, plan: BatchPlan, timeout: float | None, waited: float
    ) -> float:
        """Raises, or does what lets the next try succeed. Returns how long it waited for that."""
        buffer = self.buffers[obstacle.buffer]
        buffer.check_open()
        if obstacle.cause == NEEDS_TABLES:
            buffer.build_tables(plan)
        elif buffer.throttle:
            limit = buffer.throttle.limiter.timeout if timeout is None else timeout
            return buffer.await_batch(plan, obstacle.items, limit - waited)
        elif lack := buffer.shortage(plan):
            place = f" from buffer {obstacle.buffer} of the mixture" * self.members.value.is_mixture
            raise NotEnoughDataError(f"cannot sample {plan.view}{place}: {lack}")
        return 0.0

    def _forget_shares(self) -> None:
        """A hook for a mixture, called when a draw has failed."""

    def _follow_schedules(self, selection: Selection) -> None:
        headers, owners = selection.headers, self._owners_of(selection)
        for number, sampler in self._schedules.items():
            if len(own := np.flatnonzero(owners == number)):
                headers["beta"][own] = sampler.beta_at(int(headers["batch_number"][own[0]]))

    def _owners_of(self, selection: Selection) -> np.ndarray:
        return stream_and_position(selection.headers["key"], len(self.buffers))[0]
