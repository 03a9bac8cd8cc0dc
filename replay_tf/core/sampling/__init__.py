"""Turns stored steps into batches.

A view (`views/`) says what one item of a batch is, and its `BatchPlan` (`plans.py`) translates that
for the kernels. A batch then takes three steps, which hand on the samples of `samples.py`:

1. `draws.py` picks the start of each sample, from one of the tables of `distribution.py`.
2. `gathering.py` copies each sample's rows, and looks up where its frames are.
3. `building.py` decodes the frames and fills the arrays. Only this step runs outside the gate.
"""
