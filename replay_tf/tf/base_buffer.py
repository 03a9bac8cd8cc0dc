"""The learner's side of a buffer, whether its steps are in this process or on a cluster."""

from typing import Any, TypeVar

import tensorflow as tf

from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.errors import ReplayError
from replay_tf.core.interfaces import StoredSource
from replay_tf.core.sampling.views.base import SampleInfo, View
from replay_tf.core.stats import Stats
from replay_tf.tf.checkpoints import Checkpointed
from replay_tf.tf.datasets import batch_outputs
from replay_tf.tf.epochs import epoch_dataset
from replay_tf.tf.ops import call_op, effect_op, needs_op, unconverted
from replay_tf.tf.sampling import Sampling
from replay_tf.tf.updates import update_steps

_Self = TypeVar("_Self", bound="BaseReplayBuffer")


class BaseReplayBuffer(Checkpointed, Sampling):
    """What `ReplayBuffer` and `RayReplayBuffer` share."""

    _core: StoredSource

    def __init__(self, core: StoredSource) -> None:
        super().__init__(name="replay_buffer")
        self._core = core
        self._track_snapshot()

    @property
    def data_spec(self) -> Any:
        return self._core.layout.data_spec

    @property
    def capacity(self) -> int:
        """In steps, over all streams."""
        return self._core.options.capacity

    @property
    def num_streams(self) -> int:
        return self._core.options.num_streams

    @property
    def size(self) -> int:
        """How many steps are stored."""
        return self._core.size()

    def __len__(self) -> int:
        return self._core.size()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.stats().summary()}, {self._core.options.sampler}>"

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not isinstance(self._core, Buffer):
            raise ReplayError(
                f"a {type(self).__name__} cannot be copied or pickled, as its steps are in other "
                "processes: give those a writer(), or restore a checkpoint into a second buffer"
            )
        return super().__reduce_ex__(protocol)

    @unconverted
    def get(self, keys: Any, view: View | None = None) -> tuple[Any, SampleInfo]:
        """The batch that starts at `keys`. It raises if the view cannot start at one of them."""
        plan = self._core.plan(view)
        if not needs_op([keys]):
            return plan.nest.pack(self._core.get(plan, keys))
        keys = tf.convert_to_tensor(keys)
        outputs = batch_outputs(plan, keys.shape.num_elements())
        tensors = call_op(self._core, lambda core, at: core.get(plan, at), [keys], outputs, "get")
        return plan.nest.pack(tensors)

    @unconverted
    def epochs(
        self,
        batch_size: int,
        view: View | None = None,
        *,
        count: int = 1,
        shuffle: bool = True,
        drop_remainder: bool = False,
    ) -> tf.data.Dataset:
        """A dataset that gives every start once in each of `count` epochs, and then ends.

        An epoch lists the starts when it begins, and passes over those evicted meanwhile.
        """
        core = buffer_of(self, "epochs")
        return epoch_dataset(core, core.plan(view), batch_size, count, shuffle, drop_remainder)

    @unconverted
    def update(self, keys: Any, values: Any) -> tf.Tensor | None:
        """Writes fields into stored steps, all or none: `{"policy_info/state": states}`.

        Keys have any shape, and values are `[*keys.shape, ...]`. Evicted keys and -1 are ignored,
        and of duplicates the last wins.
        """
        core = buffer_of(self, "update")
        return update_steps(core, keys, core.changes.by_leaf(values))

    def stats(self) -> Stats:
        return self._core.stats()

    @unconverted
    def clear(self) -> tf.Tensor | None:
        """Drops every step. Their keys are not used again."""
        if needs_op():
            return effect_op(self._core, type(self._core).clear, [], "clear")
        self._core.clear()
        return None

    def close(self) -> None:
        """Ends adding and sampling, wakes waiters, and frees a directory. It can still be saved."""
        self._core.close()
