"""Turns stored steps into batches.

A view (`views/`) says what one item of a batch is, and its `BatchPlan` (`plans.py`) translates that
for the kernels. A batch then takes three steps, which hand on the samples of `samples.py`:

1. `draws.py` picks the start of each sample, from one of the tables of `distribution.py`. In an
   epoch, `epochs.py` takes it from a list instead.
2. `gathering.py` copies each sample's rows, and looks up where its frames are.
3. `building.py` decodes the frames and fills the arrays. Only this step runs outside the gate.

A buffer's *tables* are what it derives from its rows for sampling: tables of starts, and views'
caches. They have nothing to do with Reverb's. Uniform steps and windows are drawn from a
`window_table.py`, and all else from a `sum_tree.py`. Either holds only true starts, so
probabilities are exact and no draw is retried. Tables catch up with the rows at the next draw. An
add writes nothing to them, though it may drop or shrink one when it wins back memory.

A draw first checks that every buffer can give its part. If one cannot, it changes nothing and says
why, and `core/local_source.py` builds a table, waits for the rate limiter or raises.

Gathering looks up only the frames that an output reads (`frame_rows.py`). Their pages are kept
alive until the batch is built: in Python by a `Selection`, and in a native op by a lease. Python
decompresses any frames whose codec is not compiled, before `building.py` runs.
"""
