"""Stands in for the part of Reverb that TF-Agents calls, within one machine.

Call `install` before anything imports `reverb`. It loads no TensorFlow, so it can be a program's
first line. The names then take Reverb's arguments, and are found where Reverb has them, as well as
under `replay_tf.reverb`. The modules whose names start with an underscore are not public.

A step is stored once, however many items and tables refer to it, and goes with the last of them.
Equal frames are shared between writers too. For the same calls, tables give the same items, order,
sizes and probabilities as those of Reverb 0.14. The rest of this text lists the differences.

**What is missing**

These can be imported and named in annotations, but raise when they are called, with a sentence that
says what to use. So `import rlds` works, but for its transformations by patterns.

- `Client.writer`, structured writers, `TimestepDataset` and `PatternDataset`.
- Table extensions, partial steps, and a longer history for one column than for the others.
- A checkpointer's `group`, and checkpointers of your own.
- The counts of episodes and of worker time in `TableInfo`.

**Writing**

- Every step of a writer has the fields of its first, and is cast to that step's dtypes if at most a
  float's precision is lost. Reverb lets fields come and go, and wants exactly the same dtypes.
  Steps hold numbers, bools and strings, within the library's limits.
- In the server's process an item goes in at once, unless the rate limiter holds it up. There are no
  chunks to fill, so `max_chunk_length` has no effect.
- `history[[0, 2]]` gives those two steps, where Reverb 0.14 can give others. Iterating a column
  gives columns of one step, and not references to cells.

**Tables**

- A table is in one running server at a time, and starts empty in the next.
- Keys are unique within a server and below 2^63, where Reverb's are random.
- Random selectors follow `tf.random.set_seed`, as it is when the server is made.
- `Prioritized` takes an exponent of at most 5, and priorities from 0 to 3.4e38. Any other is an
  error, where a negative priority makes Reverb hang.
- A `min_size_to_sample` above `max_size` is refused, since that table would never give a sample.
- The options and the `rate_limiter_info` of a `TableInfo` are plain objects with the main fields of
  Reverb's protocol buffers.

**Datasets**

- Their ops call back into Python, so they do not work under XLA, in a SavedModel or in the tf.data
  service.
- `shapes` must have known ranks. The table's signature is checked by writers, and not when a
  dataset is made. A dataset checks each item against its own spec, before using the item up.
- In the server's process, an iterator reads ahead only from a table with a random sampler,
  `MinSize` and no `max_times_sampled`: on average `max_in_flight_samples_per_worker` items, and at
  most twice as many. Other tables give one item for each call into Python, which is slower.
- tf.data's own `prefetch` and `interleave` still read ahead, and a `clear()` cannot recall what
  they hold. For on-policy training, give the table `max_times_sampled=1`, as TF-Agents' PPO example
  does.
- `num_workers_per_iterator` and `max_samples_per_stream` are only checked.
- A dataset has the tf.data options of `ReplayBuffer.as_dataset`. They spread to any pipeline that
  does not interleave it.

**Waits and errors**

- A wait without a timeout warns after a minute and raises after a day, where Reverb's lasts for
  ever. The only negative `timeout_ms` is -1, which means no timeout.
- A waiting dataset can be deleted, does not hold up the program's exit, and raises when the server
  stops.
- Ctrl-C ends a dataset's wait, often as a `RuntimeError` of TensorFlow's. Another dataset that is
  waiting then may raise once too. A signal that your own handler takes is handled after the wait,
  as in Reverb, but a second one ends the wait with an error.
- Errors are the library's own and `DeadlineExceededError`, with their own wording.

**Several processes**

Your processes may be spawned, forked or started by hand, in any order, and each calls `install`. A
writer hashes and compresses its frames, and sends many steps in a message. Samples cross still
compressed, and their reader decodes them. Both ends check every message, and neither unpickles.

- An address names `localhost`, another address of the loopback, or this machine. Any other host is
  refused; `RayReplayBuffer` is for several machines.
- A port is only a name, and no network port is opened. It stands for a Unix socket and a lock file
  in `/tmp/replay_tf-reverb-UID`, whatever `TMPDIR` says, so containers must share that folder. The
  folder is refused if it is a link, is someone else's, or is open to others. Both files go when the
  server stops, and those of a killed server are replaced.
- On Windows, or if `/tmp` cannot be written, only the server's own process reaches it. `ActorHub`
  takes steps from other processes there.
- A server runs until it is stopped, or until it and the clients in its own process are dropped. So
  join your child processes before the program ends.
- A client's first use, and making a dataset, wait up to a minute for the server to start.
  `server_info(timeout=)` waits for another length of time.
- If the server dies, waiting and later calls raise `ClosedError`, and an iterator raises
  `tf.errors.InvalidArgumentError`. Once a new server has the port, the same clients and datasets
  reach it, but you must make new writers and iterators.
- A client that is killed or suspended affects no other. A killed one loses the items that it had
  not flushed. What a process's datasets have read ahead is lost whenever that process ends.
- A forked child can use its parent's clients, but no writer that already has steps.
- An item is sent within about 20 ms, or at a `flush`, or as the process ends.
  `flush(timeout_ms=0)` leaves no time for that. The clients and new iterators of the writer's own
  process see the item without a flush. It may take at most 3 GiB, compressed.
- An iterator reads up to `max_in_flight_samples_per_worker` items further ahead than it would in
  the server's process. Those of a queue that it leaves unused go to its process's next reader of
  that table, unless the table has been reset or restored.
- A signature keeps its containers, its bounds and TF-Agents' step types. A class of your own
  arrives as a namedtuple.

**Checkpoints**

`Client.checkpoint` replaces the one file `server.replay` in the checkpointer's folder, atomically,
and a new `Server` with that folder resumes from it. A `Server` can also go in a
`tf.train.Checkpoint`, and open writers keep their history through such a restore.

- The new tables' settings hold, where Reverb restores the old ones. With a smaller `max_size` the
  remover makes room, with a warning. A changed rate limiter starts anew within its range.
- A checkpoint is refused, with the field's name, if a table's signature has other fields than when
  it was saved, or if an item does not fit it. That includes items that were written with
  `validate_items=False`. Choose another folder to start with empty tables. A table without a
  signature takes any items.
- Items that a rate limiter holds up are saved too, as are the order of a heap's ties and the random
  state.
- As in Reverb, a saved table that the server lacks is an error, and a new table starts empty.
- Reverb's own checkpoints cannot be read, and a folder that holds only those is refused.
"""

import functools
import importlib.machinery
import sys
import types

import lazy_loader

from replay_tf.core.errors import ReplayError
from replay_tf.reverb._unsupported import PLACEHOLDERS, AbsentError, lacks

# Our modules, with the public names that each defines.
_NAMES_IN = {
    "checkpointers": "CheckpointerBase DefaultCheckpointer TempDirCheckpointer "
    "default_checkpointer",
    "client": "Client",
    "dataset": "TrajectoryDataset",
    "errors": "DeadlineExceededError ReverbError",
    "history": "TrajectoryColumn",
    "rate_limiters": "MinSize Queue RateLimiter SampleToInsertRatio Stack",
    "samples": "ReplaySample SampleInfo",
    "selectors": "Fifo Lifo MaxHeap MinHeap Prioritized Uniform",
    "server": "Server",
    "table": "Table TableInfo",
    "tf_client": "TFClient",
    "writer": "TrajectoryWriter",
}
_import_name, _, _ = lazy_loader.attach(
    __name__, submod_attrs={module: names.split() for module, names in _NAMES_IN.items()}
)

# Reverb's modules, parents first, with the names that we have of each.
_REVERB_MODULES = {
    "reverb": "Client DeadlineExceededError ReplaySample ReverbError SampleInfo Server TFClient "
    "Table TrajectoryColumn TrajectoryDataset TrajectoryWriter",
    "reverb.checkpointers": _NAMES_IN["checkpointers"],
    "reverb.client": "Client",
    "reverb.errors": _NAMES_IN["errors"],
    "reverb.item_selectors": _NAMES_IN["selectors"],
    "reverb.pattern_dataset": "",
    "reverb.platform": "",
    "reverb.platform.checkpointers_lib": _NAMES_IN["checkpointers"],
    "reverb.platform.default": "",
    "reverb.platform.default.checkpointers": _NAMES_IN["checkpointers"],
    "reverb.pybind": "",
    "reverb.rate_limiters": _NAMES_IN["rate_limiters"],
    "reverb.replay_sample": _NAMES_IN["samples"],
    "reverb.reverb_types": "TableInfo",
    "reverb.selectors": _NAMES_IN["selectors"],
    "reverb.server": "Server Table",
    "reverb.structured": "",
    "reverb.structured_writer": "",
    "reverb.tf_client": "TFClient",
    "reverb.timestep_dataset": "",
    "reverb.trajectory_dataset": "TrajectoryDataset",
    "reverb.trajectory_writer": "TrajectoryColumn TrajectoryWriter",
}


def install() -> None:
    """Makes `import reverb` find this stand-in from now on, also inside TF-Agents.

    Reverb itself need not be installed. A second call does nothing.

    Raises:
        ReplayError: Reverb itself has already been imported.
    """
    if sys.modules.get("reverb") not in (None, _stand_ins["reverb"]):
        raise ReplayError(
            "Reverb itself has already been imported; call replay_tf.reverb.install() before any "
            "`import reverb`"
        )
    sys.modules.update(_stand_ins)


def _load(module: types.ModuleType, name: str) -> object:
    """Serves as the `__getattr__` of a module that stands in for one of Reverb's."""
    if name in PLACEHOLDERS:
        return PLACEHOLDERS[name]
    if name not in module.__all__:
        raise AbsentError(
            lacks(f"{module.__name__}.{name}", "one of the names in the manual's reference")
        )
    vars(module)[name] = _import_name(name)
    return vars(module)[name]


def _make_stand_ins() -> dict[str, types.ModuleType]:
    modules: dict[str, types.ModuleType] = {}
    for path, names in _REVERB_MODULES.items():
        module = modules[path] = types.ModuleType(path, __doc__)
        vars(module).update(
            __spec__=importlib.machinery.ModuleSpec(path, None, is_package=True),
            __path__=[],
            __all__=names.split(),
            __getattr__=functools.partial(_load, module),
        )
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(modules[parent], name, module)
    return modules


_stand_ins = _make_stand_ins()
# This makes `from replay_tf import reverb` as good as `import reverb`.
__getattr__ = functools.partial(getattr, _stand_ins["reverb"])
