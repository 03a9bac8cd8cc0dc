"""What `stats()` gives."""

import dataclasses
from typing import Any

from replay_tf.core import limits


@dataclasses.dataclass(frozen=True)
class Stats:
    """A buffer's figures at one moment."""

    steps: int
    capacity: int
    num_streams: int
    steps_added: int
    steps_sampled: int  # Items, whatever their view.
    unique_frames: int
    frame_references: int
    bytes_used: int
    bytes_uncompressed: int
    mean_sample_age: float  # Steps that their streams had added since, for the latest batch.
    max_priority: float
    mean_priority: float
    ignored_priority_updates: int
    add_wait_seconds: float
    sample_wait_seconds: float
    bytes_on_disk: int = 0  # Of `bytes_used`.

    @property
    def bytes_in_memory(self) -> int:
        return self.bytes_used - self.bytes_on_disk

    @classmethod
    def total(cls, parts: "list[Stats]", capacity: int, num_streams: int) -> "Stats":
        """Of several shards together."""
        names = [field.name for field in dataclasses.fields(cls)]
        totals: dict[str, Any] = {
            name: sum(getattr(part, name) for part in parts) for name in names
        }
        for name in ("mean_sample_age", "mean_priority"):
            weighted = sum(getattr(part, name) * part.steps for part in parts)
            totals[name] = weighted / max(totals["steps"], 1)
        top = max((part.max_priority for part in parts), default=0.0)
        return cls(**totals | dict(max_priority=top, capacity=capacity, num_streams=num_streams))

    def summary(self) -> str:
        used, plain = map(limits.readable_bytes, (self.bytes_used, self.bytes_uncompressed))
        return (
            f"{self.steps:,} of {self.capacity:,} steps, {self.num_streams:,} stream(s), "
            f"{self.unique_frames:,} unique frames, {used} for {plain}"
            + f", {limits.readable_bytes(self.bytes_on_disk)} on disk"
            * bool(self.bytes_on_disk)
        )


def room_taken(used: int, on_disk: int, uncompressed: int) -> str:
    """For a line that is headed "memory"."""
    memory, disk, plain = map(limits.readable_bytes, (used - on_disk, on_disk, uncompressed))
    return f"{memory}{f' and {disk} on disk' * bool(on_disk)}, against {plain} uncompressed"
