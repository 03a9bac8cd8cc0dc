"""All the shards of a buffer as one: it shares draws out over them, and routes keys to them."""

from collections.abc import Callable, Mapping

import numpy as np

from replay_tf.actors.ray.calls import ray, read_each, require_ray
from replay_tf.actors.ray.keys import shard_of
from replay_tf.actors.ray.prefetching import Drawn
from replay_tf.actors.ray.remotes import RemoteShard, answers_of
from replay_tf.actors.ray.shards import Published, Starts
from replay_tf.actors.transfers import PackedSelection, Unpacker
from replay_tf.core.errors import InvalidArgumentError, ReplayError
from replay_tf.core.options import Options
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.threads.locks import new_lock


class ShardGroup:
    """The shards, of which stream s belongs to number `s % num_shards`. It is thread-safe.

    A shard takes our calls in order, and those that belong together are made under one lock. So a
    draw sees an update in every shard or in none, and no priority changes between its two calls.
    """

    def __init__(
        self,
        options: Options,
        num_shards: int,
        timeout: float,
        ray_options: Mapping[str, object],
        take_priorities: Callable[[], np.ndarray],
    ) -> None:
        self._lock = new_lock()  # It also guards the unpackers.
        self._num_streams = options.num_streams
        self._take_priorities = take_priorities  # It gives the NEW_PRIORITY records to be sent.
        self._top_priority = 0.0
        self._version = 0  # That of the latest `publish`.
        self._unpackers = [Unpacker(options.codecs, num_shards) for _ in range(num_shards)]
        require_ray()
        self.shards = [
            RemoteShard(number, num_shards, options, timeout, ray_options)
            for number in range(num_shards)
        ]
        try:
            calls = [(shard, shard.catch_up()) for shard in self.shards]
            for shard, run in zip(self.shards, read_each(RemoteShard.required_answer, calls)):
                shard.note_run(run)
        except BaseException:
            self.call_all("close")  # The error's traceback keeps the shards alive.
            raise
        for shard in self.shards:
            shard.start_watching()

    def call_all(self, method: str, *arguments: object) -> list["ray.ObjectRef | None"]:
        """Begins a call of each shard that is up, behind the priorities that have been set."""
        with self._lock:
            self._send_priorities()
            return [shard.call_if_up(method, *arguments) for shard in self.shards]

    def ask_all(self, method: str, *arguments: object, otherwise: object = None) -> list:
        """Returns every shard's answer, or `otherwise` for one that is down."""
        calls = self.call_all(method, *arguments)
        return answers_of(zip(self.shards, calls), otherwise)

    def send_priorities_if_idle(self) -> None:
        """Sends the priorities that have been set, unless another thread is calling the shards."""
        if self._lock.acquire(blocking=False):
            try:
                self._send_priorities()
            finally:
                self._lock.release()

    def update(self, keys: np.ndarray, arrays: dict[str, np.ndarray]) -> None:
        """Writes checked values, which are by path, and waits for the shards that are up."""
        owners = np.where(keys < 0, -1, self._owners(keys))
        calls = {}
        with self._lock:
            for shard in self.shards:
                is_own = owners == shard.number
                if is_own.any():
                    own_arrays = {path: array[is_own] for path, array in arrays.items()}
                    calls[shard] = shard.call("update", keys[is_own], own_arrays)
        answers_of([(shard, calls[shard]) for shard in calls if shard.is_up])

    def publish(self, message: bytes) -> None:
        """Puts a message in Ray's object store, and waits until the shards know where it is."""
        require_ray()
        reference = ray.put(message)
        with self._lock:
            self._version += 1
            published = Published(self._version, [reference])
            calls = [(shard, shard.publish(published)) for shard in self.shards]
        answers_of(calls)

    def reset(self, begin: Callable[[RemoteShard], "ray.ObjectRef | None"]) -> None:
        """Clears or restores every shard, by the call that `begin` makes."""
        with self._lock:
            self._take_priorities()  # They are for the steps that now go.
            self._top_priority = 0.0
            answers_of([(shard, begin(shard)) for shard in self.shards])

    def draw(self, plan: BatchPlan, fractions: np.ndarray) -> Drawn | None:
        """Draws at these fractions of the total weight, or returns None if there is no start."""
        for _ in range(len(self.shards) + 2):  # Each failure takes a shard out of the draw.
            with self._lock:
                shares, starts = self._shares(plan)
                if not shares.any():
                    return None
                owners, own_fractions = _share_out(fractions, shares)
                if selection := self._fetch("draw", plan, owners, own_fractions, shares):
                    return Drawn(selection, starts)
        raise ReplayError("the shards keep dying, or being emptied, while a batch is drawn")

    def get(self, plan: BatchPlan, keys: np.ndarray) -> Selection:
        """Selects the items at a user's keys."""
        with self._lock:
            shares, _ = self._shares(plan)
            if selection := self._fetch("get", plan, self._owners(keys), keys, shares):
                return selection
        raise InvalidArgumentError("some of the keys belong to a shard that is down")

    def shortage(self, plan: BatchPlan) -> str | None:
        """Returns why no shard has a start for this view, or None if one has."""
        reasons = self.ask_all("shortage", plan.view.for_drawing(), otherwise="it is down")
        if None in reasons:
            return None
        return "; ".join(f"shard {number}: {reason}" for number, reason in enumerate(reasons))

    def _send_priorities(self) -> None:
        """Sends the priorities that have been set since the last time. Hold the lock."""
        new = self._take_priorities()
        if not len(new):
            return
        self._top_priority = float(new["priority"].max(initial=self._top_priority))
        owners = self._owners(new["key"])
        for shard in self.shards:
            own = new[owners == shard.number]
            if shard.is_up or len(own):  # One that is only slow still has these steps.
                shard.call("update_priorities", own.tobytes(), self._top_priority)

    def _owners(self, keys: np.ndarray) -> np.ndarray:
        return shard_of(keys, self._num_streams, len(self.shards))

    def _shares(self, plan: BatchPlan) -> tuple[np.ndarray, int]:
        """Returns each shard's share of the weight of a view's starts, and their whole number."""
        answers: list[Starts] = self.ask_all("starts", plan.view.for_drawing(), otherwise=Starts())
        weights = np.array([answer.total_weight for answer in answers])
        return weights / (weights.sum() or 1), sum(answer.number for answer in answers)

    def _fetch(
        self,
        method: str,
        plan: BatchPlan,
        owners: np.ndarray,
        values: np.ndarray,
        shares: np.ndarray,
    ) -> Selection | None:
        """Calls `draw` or `get` on the owners of these fractions or keys, and joins the answers.

        It returns None if a shard gave no samples.
        """
        view = plan.view.for_drawing()
        numbers = np.unique(owners).tolist()
        calls = []
        for number in numbers:
            shard = self.shards[number]
            held = self._unpackers[number].dictionaries
            known = {id: dictionary.count for id, dictionary in held.items()}
            calls.append((shard, shard.call_if_up(method, view, values[owners == number], known)))
        answers: list[PackedSelection | None] = answers_of(calls)
        parts = []
        for number, packed in zip(numbers, answers):
            if packed is None:
                return None
            unpacker = self._unpackers[number]
            part = unpacker.unpack(packed, unpacker.dictionaries)
            part.headers["probability"] *= shares[number]
            part.headers["relative_probability"] = part.headers["probability"]
            parts.append(part)
        return Selection.merged(plan.sample_layout, parts, np.argsort(owners, kind="stable"))


def _share_out(fractions: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the shard in whose share each fraction lies, and how far into that share it is."""
    ends = np.cumsum(shares)
    last = np.flatnonzero(shares)[-1]  # Rounding may leave a fraction beyond its end.
    owners = np.minimum(np.searchsorted(ends, fractions, "right"), last)
    return owners, np.clip((fractions - (ends - shares)[owners]) / shares[owners], 0, 1)
