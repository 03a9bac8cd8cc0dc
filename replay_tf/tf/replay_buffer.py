"""The replay buffer whose steps are in this process."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from replay_tf.core import acting, loading
from replay_tf.core.buffer import Buffer
from replay_tf.core.codecs.choice import CodecLike
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.limiting.settings import RateLimiter
from replay_tf.core.options import KEEP_SAVES, Options
from replay_tf.core.paths import BinaryFile, PathLike
from replay_tf.core.sampling.samplers import Sampler, Uniform
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.sampling.views.base import View
from replay_tf.core.selecting import list_starts, select_stored
from replay_tf.core.snapshots import files
from replay_tf.core.snapshots.stream import Snapshot
from replay_tf.core.spec.storage import FramesLike
from replay_tf.core.spec.types import NestedArray, NestedSpec, Steps
from replay_tf.core.state import State
from replay_tf.core.steps.episodes import StoredEpisode, stored_episodes
from replay_tf.tf.base_buffer import BaseReplayBuffer
from replay_tf.tf.checkpoints import refuse_tracing
from replay_tf.tf.ops import call_op, needs_op, now_or_as_op, unconverted
from replay_tf.tf.write_ops import add_op, extend_op

_Self = TypeVar("_Self", bound="ReplayBuffer")


class ReplayBuffer(BaseReplayBuffer):
    """A replay buffer that keeps each distinct frame once, compressed.

    Steps come back exactly as they were added. Windows, n-step transitions and the like are
    computed when they are sampled, by a view. When a stream is full, its oldest step is evicted.

    Any spec will do for steps and windows. Fields at its top that are named as in `Trajectory` have
    that class's meaning: `step_type` (0 for FIRST, 1 for MID, 2 for LAST) and `next_step_type` tell
    episodes apart, and other views need `observation`, `action`, `reward` and `discount`. A FIRST
    step in mid-episode ends that episode, as `cut` does.

    Every method is thread-safe. The buffer can be in a `tf.train.Checkpoint`. Leaving a `with`
    block closes it. `len()` is the number of stored steps, but an empty buffer is still true.

    Args:
        data_spec: A nest of dicts, lists, tuples, namedtuples and dataclasses that describes one
            step. Its leaves have a `shape` and a `dtype`, as `ArraySpec` and `tf.TensorSpec` do,
            and hold numbers, bools or strings.
        capacity: The most steps to keep. It is split evenly over the streams, and rounded down.
        num_streams: The number of environments that add steps. No item mixes two of them.
        sampler: How starts are drawn: `Uniform()` or `Prioritized(alpha, beta)`.
        codec: How frames are compressed: "auto", "none", "zstd", "snappy", or an object with
            `compress` and `decompress`, such as `zlib`. Those are exact. `Jpeg(quality)` is not.
            See "Codecs" below.
        frames: How leaves are split into frames, which are each stored once. "Frames" below has
            the default. A choice holds for every image leaf, unless it is a dict by path, such as
            `{"observation/pixels": 0}`. The choices are:

            - an axis: each slice along it is a frame;
            - `(axis, channels)`: each `channels` slices along it, up to 16, are a frame, as in
              `(-1, 4)` for RGBA;
            - "whole": the leaf is one frame;
            - "shared": the leaf is one frame, which is not compressed. It suits a short vector
              that repeats;
            - "column": the leaf is kept plain in every step.
        history: With a number k, up to 256, steps hold single frames. Each `observation` leaf is
            then sampled with a new last axis of the latest k, newest last, and zero-padded at an
            episode's start. A stack stays whole when older steps are evicted.
        max_bytes: A budget for memory and files together, which is met by evicting the oldest
            steps of the longest streams. "The memory budget" below says what counts.
        rate_limiter: Makes sampling and adding wait for each other. Without one, nothing waits.
        seed: The seed of the draws. Without one, they differ from run to run.
        directory: A local folder to keep the frames in, which is made if need be. Checkpoints
            then refer to its files. The buffer starts empty, whatever the folder holds.
        keep_saves: How many of the newest checkpoints keep their files in `directory` even if
            they have been moved or deleted, or None for all. A checkpoint that is still where it
            was saved always keeps its files.

    Raises:
        InvalidArgumentError: An argument is out of range, or does not suit the data spec.
        StorageError: The directory cannot be written, or another buffer is using it.

    Example:
        >>> spec = {"pixels": replay_tf.ArraySpec((84, 84, 4), np.uint8)}
        >>> buffer = replay_tf.ReplayBuffer(spec, capacity=100_000)
        >>> for _ in range(10):
        ...     keys = buffer.add_batch({"pixels": np.ones((84, 84, 4), np.uint8)})
        >>> len(buffer), buffer.stats().unique_frames
        (10, 1)
        >>> steps, info = buffer.sample(32)
        >>> steps["pixels"].shape
        (32, 84, 84, 4)

    Frames:
        A leaf is stored as frames if it has two axes and at least 512 bytes, or at least 4,096
        bytes. All such leaves share one store, so `obs` and `next_obs` share their frames too. The
        content decides what is shared: nothing is assumed about padding or overlap.

        | Shape | Frames |
        |---|---|
        | (84, 84, 4) | slices of the last axis |
        | (4, 84, 84), (4, 84, 84, 3) | slices of the first axis |
        | (84, 84, 3), (84, 84, 9), (9, 84, 84) | colour images of three slices, or grey slices |
        | (84, 84), or a stack axis over 32 | one whole frame |

        Where the depth is a multiple of 3, the steps show which it is: a grey frame moves through
        its stack, and a colour stays in its channel. A leaf whose images all have two equal
        channels stays in slices. Steps come back exactly either way. If nothing is shared in 4,000
        steps, the buffer logs that once, unless it holds only single colour images.

        A smaller vector of over 1,024 bytes, such as an instruction's embedding, is "shared": kept
        once, but not compressed. If it never repeats, that costs about 50 bytes a step. Rewards
        and discounts always stay plain.

    Codecs:
        "auto" puts speed first. It stores a game's frame as runs that are copied from reference
        frames or from the frame itself. It stores a renderer's or a camera's, in whole numbers of
        8 or 16 bits, as differences from nearby pixels or from a reference. Where both fail, as
        for most float images, it uses zstd, and where that fails the frame is kept raw. Frames
        over about 9 MB also get zstd, as do those over a twentieth of `max_bytes` divided by the
        number of frame sizes.

        "auto" also stores an image of at least 512 pixels and at most 256 distinct values as
        one-byte codes and a palette, if it holds floats, integers of 32 or 64 bits, or colours
        that would otherwise compress badly. That is exact, and covers scaled bytes such as
        `x / 255`, also when they are normalised by channel. Leaves whose frames have the same size
        in bytes share one palette, so give them the same scale.

        "zstd" and "snappy" compress each frame alone, and are several times slower to sample.
        Snappy needs the `snappy` extra. "none" only keeps each frame once.

        With a codec of your own, each new frame is checked to come back exactly, and is kept raw
        if it does not shrink. Your codec may keep state: it serves one thread at a time, even if
        several buffers share it.

    Strings:
        A leaf of any fixed shape holds strings if its dtype is `tf.string`, `bytes`, `str`,
        `object` or one of NumPy's string types, whose width is ignored. Each distinct string is
        kept once, uncompressed, be it text or an encoded JPEG. A repeated one costs 4 bytes a step,
        and a new one its length and about 50 bytes.

        Strings come back as `tf.string`, or as NumPy object arrays of `bytes`, with text in UTF-8.
        Padding is the empty string. Zero bytes survive, but NumPy's fixed-width arrays drop those
        at the end, so pass binary data as `bytes`, in lists or object arrays.

        A string may have 64 MiB. It may have less where the strings of one step of every stream,
        all that long, would pass 1 GiB or a quarter of `max_bytes`.

    The memory budget:
        `max_bytes` bounds `stats().bytes_used`, which counts steps, frames, reference frames and
        the table of starts that each view needs.

        A table takes about 10 bytes a step. `Hindsight` takes 18 more, and so does `MonteCarlo`
        for each gamma, plus 9 for each further number in a reward. Short streams that get their
        steps in bursts can make that four times as much. A uniform `Window` takes only about 50
        bytes for each cut that it cannot pass. A view's first draw or epoch evicts steps to make
        room for its table. `get` never evicts, and leaves that to the next add or draw. A table is
        dropped once it has been unused for a whole turnover of the steps.

        Batches are not counted. Datasets and traced calls keep the memory of their last few
        batches for the next: in one process, up to 256 MB or two batches. So does NumPy's
        `sample`, for up to two batches of each of two sizes over 4 MB. `clear` and `close` free
        both.

    In traced functions:
        `add_batch`, `extend`, `sample`, `get`, `update_priorities`, `update`, `stack_observation`,
        `cut` and `clear` become ops, while `size` and `stats()` are read when traced. The ops
        cannot be in a function with `jit_compile=True`. Take the batch, and update priorities,
        outside such a function.

        `as_dataset`, `epochs`, `sample` and `update_priorities` are native ops that need no GIL, so
        a busy Python thread does not hold them up. The other ops call Python. So does every batch
        that needs your own code: a schedule for beta or for a mixture's shares, `Hindsight`'s
        functions, or your codec.

    Checkpoints:
        A checkpoint has the steps, their keys and priorities, the random generator and the rate
        limiter's counters, as they were at one moment. After a restore the next samples are those
        that the saved buffer would have given, and new frames are shared with the old. With
        `max_bytes`, later adds may evict at other moments, and the samples differ from then on. If
        a restore replaces the newest step of a stream that is in mid-episode, a cut comes before
        its next add, since the environment has not gone back with it.

        A restore keeps this buffer's own settings. A smaller `capacity` or `max_bytes` keeps the
        newest steps, with a warning. `Prioritized` gives equal priorities to steps that had none,
        and `Uniform` drops priorities with a warning. Another built-in codec, or other channels in
        `frames`, hold for new steps only.

        It raises `SnapshotError` if the spec, `num_streams`, `history` or a stack's axis differs,
        or if the checkpoint needs files that are not in this buffer's `directory`. So it does if
        the checkpoint is damaged, pieced together from two saves, or of a newer format. This
        buffer then stays as it was, as does every other buffer or mixture in that restore.

    Copies:
        `copy.deepcopy` and `pickle` give an independent buffer with the same steps, keys,
        priorities and next draws, through a snapshot that is held in memory. That goes for the
        drop-ins, `FrameBuffer` and your subclasses too, but not for a `RayReplayBuffer`. A copy has
        no `directory`. Your codec and your schedule for beta are copied with it, so for `pickle`
        they must be picklable; a module such as `zlib` will do. Another version may not load a
        pickle, so keep a buffer with `save` or a checkpoint, whose loading runs no code.

        A forked child gets a working copy, whatever the parent's other threads were doing with the
        buffer. A copy that reaches another process through a fork or `multiprocessing`, as in the
        workers of a PyTorch `DataLoader`, gets a random generator of its own. So no two workers
        draw the same batches, and with `seed=` a program still repeats. joblib and Ray send plain
        pickles, whose next draws are all the same. A forked child keeps its new frames in memory,
        and leaves the parent's `directory` alone.
    """

    _core: Buffer

    def __init__(
        self,
        data_spec: NestedSpec,
        capacity: int,
        *,
        num_streams: int = 1,
        sampler: Sampler = Uniform(),  # noqa: B008
        codec: CodecLike = "auto",
        frames: FramesLike | None = None,
        history: int | None = None,
        max_bytes: int | None = None,
        rate_limiter: RateLimiter | None = None,
        seed: int | None = None,
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> None:
        options = Options(
            data_spec,
            capacity,
            num_streams=num_streams,
            sampler=sampler,
            codec=codec,
            frames=frames,
            history=history,
            max_bytes=max_bytes,
            rate_limiter=rate_limiter,
            seed=seed,
            directory=directory,
            keep_saves=keep_saves,
        )
        super().__init__(Buffer(options))

    @unconverted
    def add_batch(
        self, step: NestedArray, *, stream: int | None = None, priorities: ArrayLike | None = None
    ) -> np.ndarray | tf.Tensor:
        """Adds one step to every stream, or to one stream alone.

        The values are copied, and cast to the spec's dtypes if nothing but a float's precision is
        lost. A float image is always refused for an integer spec. A step that is refused changes
        nothing. With a rate limiter, the call waits until that allows the steps. Inside
        `tf.function` it becomes an op.

        Args:
            step: A nest like the data spec, of arrays, tensors, lists or numbers. Its leaves are
                `[num_streams, ...]`. For one stream that axis is optional. A dict will do for a
                namedtuple.
            stream: The only stream to add to. By default every stream gets a step.
            priorities: A priority for each step, or one for all, if the sampler is `Prioritized`.
                By default a step gets the largest priority so far, which at first is 1.

        Returns:
            The int64 keys of the new steps, one for each stream that got one. Inside `tf.function`
            they are a tensor. A key is not used again after an eviction or `clear`, and a restore
            brings back the saved keys.

        Raises:
            InvalidStepError: The step does not match the data spec. The message names the field.
            InvalidArgumentError: There is no such stream, or the priorities are invalid.
            ReplayTimeoutError: The rate limiter did not allow the steps within its timeout.
            StorageError: The `directory` is full or read-only.
            ClosedError: The buffer has been closed.

        Example:
            >>> spec = {"reward": replay_tf.ArraySpec((), np.float32)}
            >>> buffer = replay_tf.ReplayBuffer(spec, 100, num_streams=2)
            >>> buffer.add_batch({"reward": [0.5, 1.0]}).tolist()
            [0, 1]
            >>> buffer.add_batch({"reward": 2.0}, stream=1).tolist()
            [3]
        """
        core = self._core
        leaves = core.layout.nest.flatten(step)
        if needs_op(leaves):
            return add_op(core, leaves, stream, priorities)
        return core.add(leaves, stream, priorities)

    @unconverted
    def extend(
        self, steps: NestedArray, *, stream: int | None = None, priorities: ArrayLike | None = None
    ) -> np.ndarray | tf.Tensor:
        """Adds many consecutive steps, as so many calls of `add_batch` would.

        All the steps are checked first, so invalid ones change nothing. They are then stored in
        portions of about half a megabyte, so a memory-mapped array may be larger than memory, and
        other threads go on. A timeout, a full disk or Ctrl-C leaves the steps that were stored
        before it. Inside `tf.function` it becomes an op.

        Args:
            steps: A nest like the data spec, whose leaves are `[num_streams, T, ...]`, or
                `[T, ...]` for one stream. A leaf that is a list is first made into one array, but a
                list of steps must be stacked by you.
            stream: The only stream to add to. By default every stream gets T steps.
            priorities: A priority for each step, with the leaves' outer axes, or one for all. The
                default is as for `add_batch`.

        Returns:
            The int64 keys of the new steps, with the leaves' outer axes. Inside `tf.function`
            they are a tensor.

        Raises:
            InvalidStepError: The steps do not match the data spec. The message names the field.
            InvalidArgumentError: There is no such stream, or the priorities are invalid.
            ReplayTimeoutError: The rate limiter did not allow more steps within its timeout.
            StorageError: The `directory` is full or read-only.
            ClosedError: The buffer has been closed.

        Example:
            >>> spec = replay_tf.ArraySpec((5,), np.float32)
            >>> buffer = replay_tf.ReplayBuffer(spec, 100, num_streams=2)
            >>> buffer.extend(np.zeros((2, 3, 5))).tolist()
            [[0, 2, 4], [1, 3, 5]]
        """
        core = self._core
        leaves = core.layout.nest.flatten_series(steps)
        if needs_op(leaves):
            return extend_op(core, leaves, stream, priorities)
        return core.extend(leaves, stream, priorities)

    def episodes(self) -> Iterator[Steps]:
        """Iterates over the finished episodes whose first step is still stored.

        They are listed now, and read one at a time. Any that has lost a step by its turn is
        passed over.

        Returns:
            An iterator of nests like the data spec, whose leaves are `[T, ...]` NumPy arrays
            without padding. It goes stream by stream, oldest first.

        Raises:
            InvalidArgumentError: The data spec has no `step_type` at its top.
        """
        core = self._core
        core.layout.require("episodes", "step_type")
        plan = core.plan(None)
        listed_in = core.gate.state  # A restore or a `clear` replaces the state.
        episodes = core.with_state(lambda state: list(stored_episodes(state.steps, core.layout)))

        def select_if_whole(state: State, episode: StoredEpisode) -> Selection | None:
            oldest = state.steps.rows.cursors["oldest"][episode.stream]
            if state is not listed_in or episode.positions.start < oldest:
                return None
            positions = np.arange(episode.positions.start, episode.positions.stop, dtype=np.int64)
            return select_stored(state, plan, episode.stream, positions)

        selections = (core.with_state(select_if_whole, one) for one in episodes if one.is_finished)
        return map(core.layout.nest.pack, map(plan.build_leaves, filter(None, selections)))

    @unconverted
    def cut(self, stream: int | None = None) -> tf.Tensor | None:
        """Ends the episode that is under way, so that no view joins it to the next step.

        A FIRST step that follows no LAST step does that by itself, as do `clear`, a new actor, and
        a restore while a writer is in mid-episode. If the data spec has no `step_type`, the buffer
        cannot see a reset. To sample windows from it, call this at each reset and after a resume.

        | View | At a cut |
        |---|---|
        | `Window` | It passes the cut only if the step before it shows that an episode ended. |
        | `NStep`, `MonteCarlo`, `Hindsight` | The step before it is a start only if terminal. |
        | `Episode`, `Sequence` | The step before the padding is given as LAST, unless terminal. |
        | `Chunk` | The step before it is the episode's last action, and a start. |

        A terminal step is one whose discount is 0. `Step`, `episodes` and exports give the step
        types that are stored.

        Args:
            stream: The stream whose episode to end. By default it is every stream.

        Returns:
            None. Inside `tf.function` the call becomes an op, and this is its output.

        Raises:
            InvalidArgumentError: There is no such stream.
        """
        return now_or_as_op(self._core, Buffer.cut, [] if stream is None else [stream], "cut")

    @unconverted
    def stack_observation(
        self,
        observation: NestedArray,
        step_type: ArrayLike | None = None,
        *,
        stream: int | None = None,
    ) -> Steps:
        """Returns the stack for a policy to act on, in a buffer that has `history`.

        It is the stack that this observation would be sampled as, were it added next. Nothing is
        added. Inside `tf.function` the call becomes an op.

        Args:
            observation: A nest like the spec's `observation`, batched as for `add_batch`.
            step_type: The step type of each observation. It may be left out if every episode is
                added through to its LAST step.
            stream: The only stream that the observation is from. By default it has every stream's.

        Returns:
            The observation with a new last axis on each leaf, of length `history`, newest last.

        Raises:
            InvalidArgumentError: The buffer has no `history`, or no such stream.
            InvalidStepError: The observation or the step type does not match the data spec.
        """
        core = self._core
        layout = core.layout
        if not layout.history:
            raise InvalidArgumentError("stack_observation needs a buffer made with history=")
        nest = layout.nest.children["observation"]
        leaves = nest.flatten(observation)
        if not needs_op(leaves):
            return nest.pack(acting.stack_observation(core, leaves, step_type, stream))
        count = len(leaves)

        def stack(owner: Buffer, *arrays: np.ndarray) -> list[np.ndarray]:
            step_types = arrays[count] if len(arrays) > count else None
            return acting.stack_observation(owner, list(arrays[:count]), step_types, stream)

        inputs = leaves if step_type is None else [*leaves, step_type]
        outputs = [
            ((*np.shape(value), layout.history), leaf.spec.dtype)
            for leaf, value in zip(layout.under("observation"), leaves)
        ]
        return nest.pack(call_op(core, stack, inputs, outputs, "stack_observation"))

    def starts(self, view: View | None = None) -> np.ndarray:
        """Lists the steps that a view can start from, as `get` takes them.

        Args:
            view: The view. The default is `Step()`, which can start from every step.

        Returns:
            Their int64 keys: stream by stream, oldest first.

        Raises:
            InvalidArgumentError: The data spec lacks a field that the view needs.
        """
        return self._core.with_state(list_starts, self._core.plan(view))

    @unconverted
    def save(self, path: PathLike | BinaryFile, *, progress: bool = False) -> None:
        """Writes the buffer to one file, which `load` reads.

        The file has the steps, their keys and priorities, the settings and the random generator,
        as they were at one moment. Other threads go on while it is written. It holds every
        frame, even if the buffer has a `directory`.

        A local file is written under a hidden `.tmp` name, synced and renamed. The file that it
        replaces passes on its mode, and its owner where you may set that. If the process is killed,
        a save an hour or more later removes what it left. With a URL, the replacement is as atomic
        as that file system's rename.

        An open file, such as a `BytesIO` or a pipe, need not be seekable. Flushing it is up to you.
        A non-blocking one that is not ready raises `BlockingIOError`.

        Args:
            path: A local path or a URL that `tf.io.gfile` takes, which is replaced atomically.
                Missing folders are made. Or a file that is open in binary mode, which is written
                from where it stands and left open.
            progress: Whether to show a progress bar.

        Raises:
            OSError: The file cannot be written.
            InvalidArgumentError: The URL's scheme is unknown, or the file is open as text.
            ReplayError: It is called inside `tf.function`.

        Example:
            >>> buffer = replay_tf.ReplayBuffer(replay_tf.ArraySpec((), np.int32), 100)
            >>> keys = buffer.extend([10, 11, 12])
            >>> buffer.save("steps.replay")
            >>> replay_tf.ReplayBuffer.load("steps.replay").get(keys)[0].tolist()
            [10, 11, 12]
        """
        refuse_tracing()
        files.write(Snapshot(*self._core.get_state()), path, progress)

    @classmethod
    def load(
        cls: type[_Self],
        path: PathLike | BinaryFile,
        *,
        data_spec: NestedSpec | None = None,
        codec: CodecLike | None = None,
        sampler: Sampler | None = None,
        progress: bool = False,
        memory_map: bool = False,
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> _Self:
        """Reads a file that `save` wrote into a new buffer, and verifies every frame.

        Nothing that the file names is imported or run.

        With `memory_map`, which needs Linux or another POSIX system, a process holds only the
        small leaves and about 70 bytes for each frame. New frames are not shared with the file's.
        Frames are verified half a megabyte at a time. A batch that needs a damaged part raises
        `SnapshotError`, as does a save or an export, while adds and other batches still work. A
        file from version 0.1 is verified whole. A checkpoint, a copy or a pickle of the buffer
        holds all the frames, so let each worker process load the path itself, or fork.

        Args:
            path: A local path, a URL that `tf.io.gfile` takes, or a file that is open in binary
                mode, which is read from where it stands to the saved buffer's end, and left open.
            data_spec: The saved spec in your own classes. Without it, namedtuples and dataclasses
                other than TF-Agents' come back as namedtuples with the same fields.
            codec: The codec for new frames, in place of the saved one. A codec of your own must be
                passed again.
            sampler: The sampler, in place of the saved one. One whose beta is a schedule must be
                passed again.
            progress: Whether to show a progress bar.
            memory_map: Whether to leave the frames in the file, which must be local. Any number of
                processes then share them, and the file may be larger than memory. Each part is
                verified before its first use, so a `SnapshotError` may come from a later call.
                Nothing writes to the file: new steps and priorities are in memory. It may be
                replaced or deleted, but must not be changed in place.
            directory: A local folder to keep the frames in. They go there as they are read.
            keep_saves: As for the constructor.

        Returns:
            A buffer with the saved settings, whose next samples are those that the saved buffer
            would have given.

        Raises:
            FileNotFoundError: There is no such file.
            SnapshotError: The file is damaged, of another kind or of a newer format. Or it does
                not fit `data_spec`, or needs its codec or sampler to be passed again.
            InvalidArgumentError: An argument is out of range, or the file is open as text. Or
                `memory_map` comes with a URL, an open file or a `directory`.
            StorageError: The directory cannot be written, or another buffer is using it.
        """
        given = {"data_spec": data_spec, "codec": codec, "sampler": sampler}
        core = loading.load(path, memory_map, directory, keep_saves, progress, **given)
        buffer = cls.__new__(cls)  # The constructor would make a core of its own.
        BaseReplayBuffer.__init__(buffer, core)
        return buffer
