"""A table's definition as JSON, for clients in other processes."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework.tensor_spec import BoundedTensorSpec

from replay_tf.core.spec import nests
from replay_tf.core.tables.selectors import PRIORITIZED, Selector
from replay_tf.reverb._checks import spec_to_json
from replay_tf.reverb.rate_limiters import RateLimiter
from replay_tf.reverb.selectors import Fifo, Lifo, MaxHeap, MinHeap, Prioritized, Uniform
from replay_tf.reverb.table import Table

_PLAIN_SELECTORS = {kind.kind: kind for kind in (Uniform, Fifo, Lifo, MinHeap, MaxHeap)}


def table_to_json(table: Table) -> dict[str, Any]:
    settings = table._settings
    signature = table._arguments["signature"]
    if signature is not None:
        specs: list[tf.TensorSpec] = []
        nest = nests.Nest.of(signature, specs)
        signature = nest.to_dict(map(_leaf_to_json, specs))
    return table._arguments | {
        "sampler": [settings.sampler.kind, settings.sampler.priority_exponent],
        "remover": [settings.remover.kind, settings.remover.priority_exponent],
        "rate_limiter": list(settings.limiter),
        "signature": signature,
    }


def table_from_json(description: dict[str, Any]) -> Table:
    """Returns an empty table. In its signature, a program's own classes have become namedtuples."""
    signature = description["signature"]
    arguments = description | {
        "sampler": _selector(*description["sampler"]),
        "remover": _selector(*description["remover"]),
        "rate_limiter": RateLimiter(*description["rate_limiter"]),
        "signature": signature and nests.rebuilt(signature, _leaf_from_json),
    }
    return Table(**arguments)


def _selector(kind: int, priority_exponent: float) -> Selector:
    return Prioritized(priority_exponent) if kind == PRIORITIZED else _PLAIN_SELECTORS[kind]()


def _leaf_to_json(spec: tf.TensorSpec) -> dict[str, Any]:
    description = spec_to_json(spec)
    if isinstance(spec, BoundedTensorSpec):
        description |= {"minimum": spec.minimum.tolist(), "maximum": spec.maximum.tolist()}
    return description


def _leaf_from_json(description: dict[str, Any]) -> tf.TensorSpec:
    return (BoundedTensorSpec if "minimum" in description else tf.TensorSpec)(**description)
