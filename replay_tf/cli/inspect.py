"""usage: replay-tf inspect PATH [--json] [--png=FILE] [--gif=FILE] [--name=NAME] [--directory=DIR]

Describes the buffer in a run folder, a checkpoint or a saved file. It checks every frame on the
way, and exits with 1 if anything is damaged.

It prints the spec, the steps, the complete episodes and their returns, the memory, and the
commonest strings of each field. Returns are sums of the stored rewards, so they are clipped if
those were.

--png draws twelve transitions: a step's frames, oldest first, and then the next step's newest.
--gif animates up to 2,000 steps of the complete episode with the highest return. Both show up to
eight of the observation's images, also those stored as JPEG or PNG strings. Slices that come in
threes are drawn as colours, and an instruction goes in the caption.

A checkpoint's directory is looked for in the folders around the checkpoint, and then where it was
saved. It is only read, so its run may go on. A buffer that has no directory, and would take half
the machine's memory, is unpacked into a temporary folder (TMPDIR).
"""

import json
from typing import Any

from absl import flags

from replay_tf.cli.escaping import escaped
from replay_tf.core.limits import readable_bytes
from replay_tf.core.paths import locate
from replay_tf.core.stats import room_taken
from replay_tf.inspection import pictures
from replay_tf.inspection.figures import figures_of
from replay_tf.inspection.sources import decode_jpegs, open_shards
from replay_tf.training.quiet import held_stderr


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("json", False, "print JSON", values)
    flags.DEFINE_string("png", None, "write a contact sheet of sampled transitions", values)
    flags.DEFINE_string("gif", None, "write an animation of the best episode", values)
    flags.DEFINE_string("name", None, "which buffer, if a checkpoint holds several", values)
    flags.DEFINE_string("directory", None, "the buffer's, if it has moved elsewhere", values)


def run(values: flags.FlagValues, target: str) -> None:
    with held_stderr():  # A path with a scheme loads TensorFlow.
        path = locate(target)
        png, gif = (locate(given) if given else None for given in (values.png, values.gif))
    source, shards = open_shards(path, values.name, values.directory)
    for shard in shards:
        decode_jpegs(shard)
    figures = {"source": source, **figures_of(shards)}
    print(json.dumps(figures, indent=2) if values.json else _table(figures))
    if png:
        pictures.write_contact_sheet(shards, png)
    if gif:
        pictures.write_episode_gif(shards, gif)


def _table(figures: dict[str, Any]) -> str:
    """Formats the figures as lines of a label and a text. A line whose text is None is left out."""
    sizes = (figures[name] for name in ("bytes_used", "bytes_on_disk", "bytes_uncompressed"))
    in_shards = f" in {figures['shards']} shards" if figures["shards"] > 1 else ""
    lines = [
        ("source", figures["source"]),
        ("frames in", ", ".join(figures["directories"]) or None),
        ("integrity", "verified: the checksums hold and every frame decodes"),
        ("steps", f"{figures['steps']:,} of {figures['capacity']:,}"),
        ("streams", f"{figures['num_streams']:,}{in_shards}"),
        ("episodes", f"{figures['episodes']:,} complete"),
        ("episode steps", _format_range(figures["episode_steps"])),
        ("returns", _format_range(figures["returns"])),
        ("unique frames", f"{figures['unique_frames']:,} of {figures['frame_references']:,}"),
        ("memory", room_taken(*sizes)),
        ("sampler", "prioritized" if figures["prioritized"] else "uniform"),
        ("history", figures["history"]),
    ]
    for number, (path, leaf) in enumerate(figures["spec"].items()):
        text = f"{path or 'step'}: {leaf['dtype']}{leaf['shape']}{_format_storage(leaf['frames'])}"
        lines.append(("spec" if number == 0 else "", text))
    for number, (path, strings) in enumerate(figures["strings"].items()):
        text = f"{strings['distinct']:,} distinct, {readable_bytes(strings['bytes'])}"
        lines.append(("strings" if number == 0 else "", f"{path or 'step'}: {text}"))
        for common in strings["commonest"]:
            binary = f"({readable_bytes(common['bytes'])}, not text)"
            shown = binary if common["text"] is None else f'"{common["text"]}"'
            lines.append(("", f"  {common['count']:,} x {shown}"))
    return "\n".join(f"{label:15}{escaped(str(text))}" for label, text in lines if text is not None)


def _format_storage(frames: str | int | tuple[int, int]) -> str:
    if isinstance(frames, tuple):
        return f", images of {frames[1]} channels along axis {frames[0]}"
    texts = {"column": "", "strings": "", "whole": ", one frame", "shared": ", shared"}
    return texts.get(str(frames), f", frames along axis {frames}")


def _format_range(values: dict[str, float] | None) -> str | None:
    return ", ".join(f"{name} {value:,.6g}" for name, value in values.items()) if values else None
