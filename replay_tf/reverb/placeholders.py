"""Reverb's names for what we lack. A program may import them and annotate with them."""

from typing import NoReturn

from replay_tf.reverb.errors import unsupported

# What to use in their place, and the names.
_NAMES_BY_ADVICE = {
    "Client.trajectory_writer": "Writer",
    "Client.trajectory_writer and its create_item": "Condition ConditionProto Config Pattern "
    "PatternTransform ReferenceStep StructuredWriter constant_priority_fn create_config "
    "create_reference_step infer_signature pattern_from_transform td_error unpack_pattern",
    "a TrajectoryDataset, and unbatch it for single steps": "TimestepDataset",
    "tf.data's own window or batch": "PatternDataset pattern_dataset_with_info",
    "a table without extensions": "TableExtensionBase",
    "a class in reverb.selectors": "SelectorType",
    "a nest of tf.TensorSpec": "SpecNest",
}


class Placeholder(type):
    """The type of a class that refuses to be called, as do its methods."""

    _part: str
    _instead: str

    def __call__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise unsupported(cls._part, cls._instead)

    def __getattr__(cls, name: str) -> "Placeholder":
        if name.startswith("_"):  # `typing` and others probe classes for such names.
            raise AttributeError(name)
        return _placeholder(f"{cls._part}.{name}", cls._instead)


def _placeholder(part: str, instead: str) -> Placeholder:
    return Placeholder(part, (), {"_part": part, "_instead": instead})


PLACEHOLDERS = {
    name: _placeholder(name, instead)
    for instead, names in _NAMES_BY_ADVICE.items()
    for name in names.split()
}
