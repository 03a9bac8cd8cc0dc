"""A buffer in shards on a Ray cluster.

A shard is a plain `Buffer` in a Ray actor. The learner's `ShardedSource` is a `Member`, as a
`Buffer` is, so it shares the ops, the mixtures and the rate limiter. Only the first two steps of a
batch differ: the shards have drawn and gathered its samples ahead of time, and `draw` copies them
from a queue (`core/sampling/queues.py`).

- `prefetching.py` keeps a queue for each view, and fetches the next while one is in use. A fetch
  grows with the number of shards, so that the calls for each batch do not.
- `shard_group.py` makes one fetch. It sends the new priorities, and asks each shard for its total
  weight and then for its share.
- `admission.py` is a thread that asks the learner's `Limiter`, as a collector would, and has a
  shard store that many waiting steps.
- `remotes.py` is one shard as the learner sees it: whether it is up, its last snapshot, and its
  return after a death.
- `shards.py` is the shard itself, and `keys.py` has its keys, which jump after each death.
- `intake.py` is a shard's side of its writers, and `links.py` a writer's side.
"""
