"""Adjusts what mkdocstrings reads from the source, before it renders the reference."""

import griffe


class ForReaders(griffe.Extension):
    """Shows examples as code, and defaults as their values."""

    def on_object(self, *, obj: griffe.Object, **_: object) -> None:
        """Adjusts one module, class, function or attribute, once the whole package is read."""
        if obj.docstring:
            # Only under this title is `>>>` a prompt, and not three of Markdown's quotes.
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
        if isinstance(obj, griffe.Function):
            for parameter in obj.parameters:
                if _is_constant(parameter.default):
                    constant = obj.modules_collection[parameter.default.canonical_path]
                    parameter.default = constant.value
                elif str(parameter.default) == "dataclasses.field()":  # It has no default.
                    parameter.default = None


def _is_constant(default: object) -> bool:
    return isinstance(default, griffe.ExprName) and default.name.isupper()
