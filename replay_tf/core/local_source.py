"""What buffers and mixtures share: the drawing and building of batches in this process."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core.errors import ClosedError, NotEnoughDataError
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.interfaces import BatchSource, StoredSource
from replay_tf.core.limiting.limiter import Limiter
from replay_tf.core.options import require_prioritized
from replay_tf.core.sampling import draws, priorities, samplers
from replay_tf.core.sampling.draws import DRAW_STATUS, MEMBER, MEMBERS, NEEDS_TABLES, Members
from replay_tf.core.sampling.output_buffers import (
    Allocate,
    OutputBufferPool,
    RecurringOutputBuffers,
)
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.state import TablesGate
from replay_tf.core.steps.changes import Changes
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.threads.gate import Gate

_Result = TypeVar("_Result")


class Obstacle(NamedTuple):
    """Why a draw failed."""

    cause: int  # As `draws.draw` returns it.
    buffer: int  # The number of the buffer that could not give its part of the batch.
    items: int  # The size of that part.


class LocalSource(BatchSource):
    """Gives batches, and takes priorities, through the kernels that the native ops run too.

    It is the thread-safe base of `Member` and `MixedSource`: to the kernels, a lone buffer is a
    mixture of one. They do all that needs no Python. This class waits, has tables built, calls the
    user's schedules and raises the errors.
    """

    gate: Gate
    has_schedule: bool  # Every batch needs a call of a user's function before it can be built.

    @property
    def buffers(self) -> Sequence["Member"]:
        """The buffers that it draws from."""
        raise NotImplementedError

    def _link_buffers(self, is_mixture: bool) -> None:
        """Tells the kernels about the buffers. A subclass's constructor calls it."""
        self.output_buffers = RecurringOutputBuffers()
        self.allocators = [buffer.allocator for buffer in self.buffers if buffer.allocator]
        self._state_gates = [buffer.gate for buffer in self.buffers]
        # Every source takes these in the same order, so that none waits for another in a circle.
        self._other_gates = sorted(
            {gate for gate in self._state_gates if gate is not self.gate}, key=id
        )
        self.gates = [self.gate, *self._other_gates]

        self._schedules: dict[int, samplers.Prioritized] = {}  # By buffer, where beta is one.
        records = np.zeros(len(self.buffers), MEMBER)
        records["has_share"] = records["share_end"] = 1
        for number, (record, buffer) in enumerate(zip(records, self.buffers)):
            record["gate"] = buffer.gate.memory.address
            record["limiter"] = buffer.limiter.address
            record["remote"] = buffer.remote_address
            sampler = buffer.options.sampler
            if isinstance(sampler, samplers.Prioritized):
                if callable(sampler.beta):
                    self._schedules[number] = sampler
                else:
                    record["beta"] = sampler.beta
        self.has_schedule = bool(self._schedules)

        addresses = np.array([gate.memory.address for gate in self.gates], np.int64)
        owners: list[object] = [gate.memory for gate in self.gates]
        owners += [buffer.limiter for buffer in self.buffers]
        owners += [allocator.read_ahead for allocator in self.allocators]
        members = Members(addresses, records, np.zeros(1, DRAW_STATUS), is_mixture)
        self.members = MEMBERS.pack(members, owners)

    def sample(
        self, plan: BatchPlan, count: int, allocate: Allocate | None = None
    ) -> list[np.ndarray]:
        return self.build(plan, self.draw(plan, count), allocate)

    @staticmethod
    def batch_sampler(plan: BatchPlan, count: int) -> Callable[["LocalSource"], list[np.ndarray]]:
        output_buffers = OutputBufferPool()
        return lambda source: source.sample(plan, count, output_buffers)

    def sample_timeout(self, count: int) -> float | None:
        parts = zip(self.buffers, self._expected_parts(count))
        timeouts = [buffer.limiter.sample_timeout(part) for buffer, part in parts]
        return min((timeout for timeout in timeouts if timeout is not None), default=None)

    def draw(
        self,
        plan: BatchPlan,
        count: int,
        timeout: float | None = None,
        fractions: np.ndarray | None = None,
    ) -> Selection:
        """Draws the samples of a batch, and copies their rows. No frame is decoded yet.

        Args:
            plan: The plan of the view to draw.
            count: The batch size.
            timeout: How long to wait, in place of the rate limiters' own timeouts.
            fractions: Where along the total weight to draw, in place of at random.

        Returns:
            The samples, for `build`.
        """
        selection = Selection(plan.sample_layout, count)
        has_fractions = fractions is not None
        if has_fractions:
            selection.headers["fraction"] = fractions
        waited = 0.0
        try:
            while obstacle := self.gate.exclusively(self._try_draw, plan, selection, has_fractions):
                waited += self._overcome(obstacle, plan, timeout, waited)
        except BaseException:
            self._on_failed_draw()
            for buffer in self.buffers:
                buffer.abandon_draw(plan)
            raise
        if self._schedules:
            self.refunding(selection, self._follow_schedules, selection)
        return selection

    def build(
        self, plan: BatchPlan, selection: Selection, allocate: Allocate | None = None
    ) -> list[np.ndarray]:
        """Decodes the samples that `draw` gave into the arrays of a batch."""
        return self.refunding(selection, plan.build, selection, allocate or self.output_buffers)

    def refunding(
        self, selection: Selection, action: Callable[..., _Result], *arguments: object
    ) -> _Result:
        """Calls `action`. If that fails, the rate limiters take the samples back."""
        try:
            return action(*arguments)
        except BaseException:
            owners = self._buffer_numbers(selection)
            for number, buffer in enumerate(self.buffers):
                count = np.count_nonzero(owners == number)
                buffer.gate.exclusively(buffer.limiter.refund_samples, count)
                buffer.limiter.wake()
            raise

    def update_priorities(self, keys: ArrayLike, new_priorities: ArrayLike) -> None:
        require_prioritized(self.is_prioritized, "update_priorities")
        keys = samplers.checked_keys(keys)
        checked = samplers.checked_priorities(new_priorities, len(keys))
        holding(self.gates, self._update_priorities, keys, checked)
        for buffer in self.buffers:
            buffer.limiter.wake()

    def is_slow_to_decode(self) -> bool:
        """Tells whether a buffer holds JPEGs, or will."""
        return any(
            buffer.options.codecs.jpeg_quality or buffer.has_jpegs for buffer in self.buffers
        )

    def read_ahead_address(self) -> int:
        """Returns where the state is of what reads a buffer's files ahead, or 0 without files."""
        readers = [allocator.read_ahead for allocator in self.allocators]
        return max((reader.address for reader in readers if reader), default=0)

    def _update_priorities(self, keys: np.ndarray, checked: np.ndarray) -> None:
        for buffer in self.buffers:
            buffer.prepare_for_priorities(len(keys))
        priorities.update(self.members.address, keys, checked)

    def _expected_parts(self, count: int) -> list[int]:
        """Returns each buffer's part of the next batch. A mixture overrides it."""
        return [count]

    def _try_draw(
        self, plan: BatchPlan, selection: Selection, has_fractions: bool
    ) -> Obstacle | None:
        """Runs the draw kernel once, with the gates held. It draws the whole batch or nothing."""
        selection.stores = [store for gate in self._state_gates for store in gate.publish_tables()]
        cause = draws.draw(
            self.members.address,
            plan.draw_arguments.address,
            selection.address,
            selection.count,
            has_fractions,
        )
        if not cause:
            return None
        batch = self.members.value.status[0]
        return Obstacle(cause, int(batch["blocked"]), int(batch["items"]))

    def _overcome(
        self, obstacle: Obstacle, plan: BatchPlan, timeout: float | None, waited: float
    ) -> float:
        """Raises, or does what lets the next try succeed. Returns how long it waited for that."""
        buffer = self.buffers[obstacle.buffer]
        buffer.check_open()

        def shortage() -> str | None:
            return buffer.shortage(plan)

        if obstacle.cause == NEEDS_TABLES and buffer.prepare_for_draw(plan, obstacle.items):
            return 0.0
        if buffer.limiter.is_active:
            limit = buffer.limiter.settings.timeout if timeout is None else timeout
            try:
                return buffer.limiter.await_samples(
                    obstacle.items, buffer.size_for_limiter, shortage, limit - waited
                )
            except ClosedError:
                buffer.check_open()  # A failure says more than that the buffer was closed for it.
                raise
        if reason := shortage():
            is_mixture = self.members.value.is_mixture
            place = f" from buffer {obstacle.buffer} of the mixture" if is_mixture else ""
            raise NotEnoughDataError(f"cannot sample {plan.view}{place}: {reason}")
        return 0.0

    def _on_failed_draw(self) -> None:
        """Does nothing here. A mixture overrides it."""

    def _follow_schedules(self, selection: Selection) -> None:
        """Gives each sample the beta that its buffer's schedule has for this batch."""
        headers = selection.headers
        owners = self._buffer_numbers(selection)
        for number, sampler in self._schedules.items():
            own = np.flatnonzero(owners == number)
            if len(own):
                headers["beta"][own] = sampler.beta_at(int(headers["batch_number"][own[0]]))

    def _buffer_numbers(self, selection: Selection) -> np.ndarray:
        """Returns which buffer each sample is from."""
        numbers, _ = stream_and_position(selection.headers["key"], len(self.buffers))
        return numbers


class Member(LocalSource, StoredSource):
    """A buffer, which gives batches alone or in a mixture: a `Buffer`, or shards on a cluster."""

    gate: TablesGate
    limiter: Limiter
    changes: Changes
    allocator: PageAllocator | None = None  # It is None if the steps are in other processes.
    remote_address = 0  # If they are, this is the address of the buffer's REMOTE.

    @property
    def buffers(self) -> Sequence["Member"]:
        return [self]

    @property
    def has_jpegs(self) -> bool:
        """Whether it is known to hold JPEGs."""
        return False

    def size_for_limiter(self) -> int:
        """Returns the number of steps that an active rate limiter goes by. It never waits."""
        return self.size()

    def check_open(self) -> None:
        """Raises if the buffer has been closed."""
        raise NotImplementedError

    def prepare_for_draw(self, plan: BatchPlan, items: int) -> bool:
        """Gets the tables or the queue that a draw has lacked. Returns False if it has no start."""
        raise NotImplementedError

    def abandon_draw(self, plan: BatchPlan) -> None:
        """Learns that a draw has failed, and will not use what was prepared for it."""

    def prepare_for_priorities(self, count: int) -> None:
        """Lets the kernel take so many priorities. The caller holds the gate."""
        raise NotImplementedError

    def shortage(self, plan: BatchPlan) -> str | None:
        """Returns why nothing can be drawn for this view, or None if something can."""
        raise NotImplementedError

    def update(self, keys: ArrayLike, values: dict[Leaf, ArrayLike]) -> None:
        """Writes new leaves into stored steps, all or none. `changes.by_leaf` makes the dict."""
        raise NotImplementedError


def holding(gates: Sequence[Gate], action: Callable[..., _Result], *arguments: object) -> _Result:
    """Takes one or more gates in order, and calls `action` while it holds them all."""
    if len(gates) == 1:
        return gates[0].exclusively(action, *arguments)
    return gates[0].exclusively(holding, gates[1:], action, *arguments)
