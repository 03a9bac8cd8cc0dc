"""A `HandleStore` as a snapshot: each frame's reference count and size, then the frames."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.core.kernels.index import REFERENCES
from replay_tf.core.snapshots import frames
from replay_tf.core.snapshots.stream import (
    Body,
    Loader,
    Part,
    Reading,
    Snapshot,
    damaged,
    require_kind,
)
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.store.handle_store import MAX_KINDS, HandleStore
from replay_tf.core.support import limits

_KIND = "frame buffer"


def capture(store: HandleStore) -> Snapshot:
    with store.lock:
        manifest, parts = frames.capture(store.frames)
        references = store.frames.holdings.index.identities[: manifest["ids"], REFERENCES]
        counts = np.stack([references, store.sizes[: manifest["ids"]] * (references > 0)])
        kinds = [kind.describe() for kind in store.kinds]
    return Snapshot({"kind": _KIND, "shapes": kinds, "store": manifest}, [Part.of(counts), *parts])


def restorer(store: HandleStore, size: int) -> Loader:
    """A loader whose result is a function that puts the snapshot in `store`."""

    def read(manifest: dict[str, Any], body: Body) -> Reading:
        require_kind(manifest, _KIND)
        kinds = [ArraySpec.described(kind) for kind in manifest["shapes"][:MAX_KINDS]]
        loaded = store.new_store()
        reader = frames.FrameReader(loaded, manifest["store"], store.codecs)
        counts = body.array((2, reader.ids), np.int64, "reference counts")
        yield counts
        yield from reader.read(body)

        def finish() -> Callable[[], None]:
            references, sizes = counts
            allowed = [kind.nbytes for kind in kinds if 0 < kind.nbytes <= limits.MAX_FRAME_BYTES]
            if ((references < 0) | (references != 0) & ~np.isin(sizes, allowed)).any():
                raise damaged("a frame's reference count or size is out of range")
            reader.finish(references, sizes)
            return functools.partial(store.replace, loaded, kinds, sizes.astype(np.int32))

        return finish

    return Loader(size, read)
