"""Datasets in and out: RLDS, Minari, and the files of TF-Agents' `TFRecordObserver`."""
