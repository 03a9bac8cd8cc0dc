"""What `replay-tf bench` runs: comparisons of replay_tf with other buffers, which are its peers.

A suite (`suites/`) chooses steps (`workloads.py`) and buffers (`peers.py`), has them measured in a
fresh process (`trials.py`, with the clocks of `timing.py`), and adds rows and targets to a report.
TensorFlow and the peers are imported inside functions, so that only those processes load them.
"""
