"""Steps as rows: their streams and episodes, and their way into the store.

An add takes two stages. Under the write lock, `stager.py` has `staging.py` check and copy the
leaves, split stacks into frames and hash them, and then has the new frames compressed. Under the
gate, `step_store.py` runs the one kernel that stores it all, `store_kernels.commit`. That appends
the payloads and the rows, and evicts the steps beyond the capacity, which frees the frames that no
other row uses. If it lacks room it changes nothing, and is called again once room has been made.

`Buffer.extend` has `series.py` check all of its input, and then takes both stages for one portion
after another. An actor stages in its own process, and `Buffer.add_encoded` does the rest.

An update is staged by `changes.py` as an add would be. One kernel, `store_kernels.rewrite`, then
stores its frames and changes the rows in place. So a page of rows that a snapshot or an export has
yet to read is copied first. A batch already has copies of its rows. New rewards or discounts empty
the caches of returns, and after new discounts the starts and the gaps are found again.

Strings and shared vectors are kept as frames that are never compressed: staging has their payloads
ready, and the encoder skips them. Each string of a leaf has a slot of its own.
"""
