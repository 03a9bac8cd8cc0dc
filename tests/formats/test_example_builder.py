import numpy as np
import tensorflow as tf

from replay_tf.formats.example_builder import ExampleBuilder


def test_tensorflow_parses_every_value_that_was_added():
    random = np.random.default_rng(0)
    builder = ExampleBuilder()
    dtypes = {"strings": tf.string, "flo\u00e4ts" * 30: tf.float32, "integers": tf.int64}
    wanted = {key: tf.io.RaggedFeature(dtype) for key, dtype in dtypes.items()}
    adders = builder.add_strings, builder.add_floats, builder.add_integers
    # The lengths pass those at which a varint takes another byte.
    for size in [*range(1, 140), 4095, 4096, 16383, 16384]:
        expected = {key: [] for key in dtypes}
        for _ in range(random.integers(1, 4)):
            strings = np.array([b"", random.bytes(size)], object)
            floats = random.random(size, np.float32)
            integers = random.integers(-(2**63), 2**63, size) >> random.integers(64, size=size)
            for key, add, values in zip(dtypes, adders, (strings, floats, integers)):
                add(key, values)
                expected[key] += values.tolist()
        record = bytes(builder.take())
        parsed = tf.io.parse_single_example(record, wanted)
        assert {key: values.numpy().tolist() for key, values in parsed.items()} == expected
        assert tf.train.Example.FromString(record).ByteSize() == len(record)
        assert builder.nbytes == 0
