"""The figures that a buffer reports about itself."""

import dataclasses
from collections.abc import Sequence

from replay_tf.core.limits import readable_bytes


@dataclasses.dataclass(frozen=True)
class Stats:
    """A buffer's figures at one moment, as its `stats` method returns them.

    Attributes:
        steps: How many steps are stored.
        capacity: The most steps that it keeps.
        num_streams: How many streams those are split over.
        steps_added: How many steps have been added since the start, also before a `clear`.
        steps_sampled: How many items have been sampled since the start, whatever their view.
        unique_frames: How many distinct frames, strings and shared vectors are stored.
        frame_references: How often the stored steps refer to those.
        bytes_used: What the steps take, in memory and on disk.
        bytes_uncompressed: What they would take in a plain buffer, with 8 bytes for a string.
        mean_sample_age: How many steps each item's stream had added since it, on average over the
            latest batch.
        max_priority: The largest priority so far, which new steps get. It is 0 without priorities.
        mean_priority: The mean priority of the stored steps. It is 0 without priorities.
        ignored_priority_updates: How many new priorities were ignored, as those of evicted steps.
        add_wait_seconds: The time that adds have waited for the rate limiter.
        sample_wait_seconds: The time that samples have waited for it.
        bytes_on_disk: The part of `bytes_used` that is in the buffer's `directory` or mapped file.
    """

    steps: int
    capacity: int
    num_streams: int
    steps_added: int
    steps_sampled: int
    unique_frames: int
    frame_references: int
    bytes_used: int
    bytes_uncompressed: int
    mean_sample_age: float
    max_priority: float
    mean_priority: float
    ignored_priority_updates: int
    add_wait_seconds: float
    sample_wait_seconds: float
    bytes_on_disk: int = 0

    @property
    def bytes_in_memory(self) -> int:
        """The part of `bytes_used` that is not on disk."""
        return self.bytes_used - self.bytes_on_disk

    @classmethod
    def total(cls, parts: Sequence["Stats"], capacity: int, num_streams: int) -> "Stats":
        """Adds up the figures of several shards.

        Args:
            parts: The figures of the shards that answered.
            capacity: The capacity of all the shards, whether they answered or not.
            num_streams: The streams of all the shards.

        Returns:
            The figures of the shards as one buffer.
        """
        names = [field.name for field in dataclasses.fields(cls)]
        totals = {name: sum(getattr(part, name) for part in parts) for name in names}
        for name in ("mean_sample_age", "mean_priority"):
            weighted = sum(getattr(part, name) * part.steps for part in parts)
            totals[name] = weighted / max(totals["steps"], 1)
        totals["max_priority"] = max((part.max_priority for part in parts), default=0.0)
        return cls(**totals | {"capacity": capacity, "num_streams": num_streams})

    def summary(self) -> str:
        """Puts the main figures in words.

        Returns:
            One line, with the steps, the streams, the frames and their size.
        """
        on_disk = f", {readable_bytes(self.bytes_on_disk)} on disk" if self.bytes_on_disk else ""
        return (
            f"{self.steps:,} of {self.capacity:,} steps, {self.num_streams:,} stream(s), "
            f"{self.unique_frames:,} unique frames, {readable_bytes(self.bytes_used)} in memory"
            f"{on_disk}, {readable_bytes(self.bytes_uncompressed)} uncompressed"
        )


def room_taken(used: int, on_disk: int, uncompressed: int) -> str:
    """Words a buffer's size for a line of a report that is headed "memory"."""
    disk = f" and {readable_bytes(on_disk)} on disk" if on_disk else ""
    memory = readable_bytes(used - on_disk)
    return f"{memory}{disk}, against {readable_bytes(uncompressed)} uncompressed"
