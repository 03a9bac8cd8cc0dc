"""What `replay-tf bench` runs: workloads, peers, measurements and the report."""
