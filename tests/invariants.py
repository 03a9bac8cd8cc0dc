"""Asserts that the tables inside a buffer agree with each other."""

import numpy as np

from replay_tf.core.codecs.codec import UNCOMPRESSED
from replay_tf.core.frames.frame_index import total
from replay_tf.core.sampling import sum_tree
from replay_tf.core.sampling.starts import OUTGROWN
from replay_tf.core.sampling.window_table import WindowTable
from replay_tf.core.steps import priority_sum


def check_invariants(buffer):
    """Checks a public buffer or its core, also while other threads use it."""
    core = getattr(buffer, "_core", buffer)
    with core._write_lock:
        core.with_state(lambda state: check_steps(state.store))
        core.with_state(lambda state: check_sampling_tables(state.distribution, state.steps.rows))


def check_steps(store):
    steps = store.steps
    rows = steps.rows
    lengths = steps.lengths()
    assert ((0 <= lengths) & (lengths <= rows.capacity)).all(), "a wrong length"
    check_frames(store.frames, store._count_references()[0])

    held = steps._held_blocks()
    assert (held <= rows.cursors["ring_mask"] + 1).all(), "a ring is too short"
    assert held.sum() * steps._block_bytes == rows.pages["live"].sum(), "wrong page totals"
    assert (rows.pages["filled"] <= rows.pages["room"]).all(), "a page overflows"
    assert set(rows.pages["address"].tolist()) <= {0, *steps._pages}, "a lost page"
    running_sum = priority_sum.value_of(rows.priority_sum)
    assert np.isclose(running_sum, steps.priorities().sum(), 1e-9, 0), "a wrong priority sum"


def check_frames(frames, references):
    """Checks a frame store, given its owner's count of the uses of each frame id."""
    index, pages, codecs = frames._tables
    places = index.places[: total(index, "ids_issued")]
    live = places["length"] > 0
    assert np.array_equal(references, index.identities["references"][: len(places)]), "wrong counts"
    assert np.array_equal(references > 0, live), "a leaked or dangling frame"
    totals = total(index, "frames"), total(index, "references")
    assert totals == (live.sum(), references.sum()), "wrong totals"

    listed = np.sort(index.table[index.table > 0] - 1)
    assert np.array_equal(listed, np.flatnonzero(live)), "the table lists the wrong frames"
    if len(index.next_table):
        rehashed = np.sort(index.next_table[index.next_table > 0] - 1)
        assert np.array_equal(rehashed, listed[listed < total(index, "rehashed")]), "a wrong table"

    live_bytes = np.bincount(places["page"][live], places["length"][live], len(index.pages))
    assert np.array_equal(live_bytes, index.pages["live"]), "wrong page totals"
    assert all(pages[page] for page in np.flatnonzero(index.pages["live"])), "a lost page"
    users = np.bincount(places["codec"][live], minlength=len(index.codecs))
    assert np.array_equal(users, index.codecs["users"]), "wrong codec totals"
    used = np.flatnonzero(index.codecs["users"][1:]) + 1
    assert UNCOMPRESSED not in [codecs[number] for number in used], "a lost codec"


def check_sampling_tables(distribution, rows):
    """Checks that each table equals one that is built from scratch."""
    for old in filter(None, distribution._trees.values()):
        new = distribution._new_tree(old.value.rule)
        if OUTGROWN not in [sum_tree.follow(rows, tree.address) for tree in (old, new)]:
            assert np.array_equal(old.value.nodes, new.value.nodes), "a stale tree"
            leaves = old.value.nodes[: old.value.levels[1]]
            assert old.value.drawable == np.count_nonzero(leaves), "a wrong count of starts"
    for rule, table in distribution._windows.items():
        count = WindowTable(len(rows.cursors), rule.lookahead).count(rows)
        assert table.copy().count(rows) == count, "a stale table"
