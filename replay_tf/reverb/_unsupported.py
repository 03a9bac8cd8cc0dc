"""The refusals of what only Reverb has. A program may still import and annotate with its names."""

from typing import NoReturn

from replay_tf.reverb.errors import ReverbError

# What to use instead, and Reverb's names for which that holds.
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


class UnsupportedError(ReverbError, NotImplementedError):
    """A program used a feature that only Reverb has."""


class AbsentError(UnsupportedError, AttributeError):
    """A name is missing. `pickle` and others probe every module, and expect an `AttributeError`."""


def lacks(feature: str, advice: str) -> str:
    """Returns the message for either error."""
    return f"replay_tf.reverb does not have {feature}, so use {advice}"


class _Placeholder(type):
    """The type of a class that refuses to be called, as do its methods."""

    _advice: str

    def __call__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(lacks(cls.__name__, cls._advice))

    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):  # `typing` and others probe classes for such names.
            raise AttributeError(name)
        return placeholder(f"{cls.__name__}.{name}", cls._advice)


def placeholder(feature: str, advice: str) -> type:
    return _Placeholder(feature, (), {"_advice": advice})


PLACEHOLDERS = {
    name: placeholder(name, advice)
    for advice, names in _NAMES_BY_ADVICE.items()
    for name in names.split()
}
