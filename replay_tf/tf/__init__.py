"""The TensorFlow side: the buffer as a trackable, its ops and its dataset."""
