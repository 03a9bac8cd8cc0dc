"""Reads the features.json of a TFDS dataset.

TFDS would import every class that the file names, so the containers are walked here, and it is
handed only leaves of its own classes.
"""

import json
import math
from typing import Any

import numpy as np

from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.formats.errors import needing_extra
from replay_tf.formats.records import IMAGE, PLAIN, Feature

with needing_extra():
    import tensorflow_datasets as tfds

_PACKAGE = "tensorflow_datasets.core.features."
_DICT = "features_dict.FeaturesDict"
_SEQUENCES = "sequence_feature.Sequence", "dataset_feature.Dataset"
_LEAVES = (
    "bounding_boxes.BBoxFeature class_label_feature.ClassLabel feature.Tensor image_feature.Image "
    "labeled_image.LabeledImage scalar.Scalar tensor_feature.Tensor text_feature.Text"
).split()
_VARIABLE = "its shape varies"


def episode_features(description: Any) -> Any:
    """Nested dicts of `Feature`s, with the reason in place of each that cannot be read.

    Those under "steps" describe one step.
    """
    return _walk(description, (), ())


def _walk(node: dict, route: tuple[str, ...], lengths: tuple[int, ...], depth: int = 0) -> Any:
    """`depth` counts the sequences around the node; `lengths` are theirs, but for the steps'."""
    if "type" in node:  # Before TFDS 4.5, and as JSON text for a while.
        name, content, is_proto = node["type"], node["content"], bool(node.get("proto_cls"))
        content = json.loads(content) if isinstance(content, str) else content
    else:
        name, is_proto = node["pythonClassName"], True
        content = next(value for value in node.values() if isinstance(value, dict))
    kind = name.removeprefix(_PACKAGE) if name.startswith(_PACKAGE) else None
    if kind in _SEQUENCES:
        if route != ("steps",) or depth:
            length = content.get("length", 0)
            if length is None or int(length) < 0:
                return _VARIABLE
            lengths = (*lengths, int(length))
        return _walk(content["feature"], route, lengths, depth + 1)
    if route == ("steps",) and not depth:
        return "it is no sequence"
    if kind == _DICT:
        children = content.get("features", {}) if is_proto else content
        return {key: _walk(child, (*route, key), lengths, depth) for key, child in children.items()}
    if kind not in _LEAVES:
        return f"it is a {name!r}"
    key = "/".join(route) + "/ragged_flat_values" * (depth > 1)
    return _leaf(tfds.features.FeatureConnector.from_json(node), key, lengths)


def _leaf(connector: Any, key: str, lengths: tuple[int, ...]) -> Feature | str:
    info = connector.get_tensor_info()
    if None in info.shape:
        return _VARIABLE
    spec = ArraySpec((*lengths, *info.shape), np.dtype(info.np_dtype))
    if isinstance(connector, tfds.features.Image):
        encoding = IMAGE
    else:
        encoding = getattr(connector.to_json_content(), "encoding", PLAIN)
    values = math.prod(spec.shape if encoding == PLAIN else lengths)
    return Feature(key, spec.shape, spec.dtype, encoding, values, info.default_value)
