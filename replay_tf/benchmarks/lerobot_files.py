"""Writes a LeRobot v3 dataset, with its videos encoded as LeRobot encodes them by default."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet

DEFAULT_CODEC = "libsvtav1"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_PER_CHUNK = 1000

Features = Mapping[str, np.ndarray]  # It maps a name, such as "action", to an array of [time, ...].


def write_lerobot(
    folder: Path,
    episodes: Sequence[Features],
    *,
    fps: int = 30,
    codec: str = DEFAULT_CODEC,
    episodes_per_file: int = 1000,
    task: str = "do the task",
) -> None:
    """Writes episodes to a folder, with every file but the statistics.

    A feature of uint8 and [time, height, width, 3] becomes a video, and any other a column. The
    timestamps and the indices are added.
    """
    cameras = [name for name, array in episodes[0].items() if _is_camera(array)]
    records: list[dict] = []
    for number, first in enumerate(range(0, len(episodes), episodes_per_file)):
        place = dict(zip(("chunk_index", "file_index"), divmod(number, _FILES_PER_CHUNK)))
        group = episodes[first : first + episodes_per_file]
        rows = []
        start = 0
        for episode in group:
            first_index = records[-1]["dataset_to_index"] if records else 0
            rows.append(_rows_of(episode, len(records), first_index, fps))
            stop = start + len(rows[-1]["index"])
            span = {"from_timestamp": start / fps, "to_timestamp": stop / fps, **place}
            records.append(
                {
                    "episode_index": len(records),
                    "tasks": [task],
                    "length": stop - start,
                    "dataset_from_index": first_index,
                    "dataset_to_index": first_index + stop - start,
                    **{f"data/{key}": value for key, value in place.items()},
                    **{f"videos/{name}/{key}": span[key] for name in cameras for key in span},
                }
            )
            start = stop
        write_parquet(folder / DATA_PATH.format(**place), [table_of(one) for one in rows])
        for name in cameras:
            file = folder / VIDEO_PATH.format(video_key=name, **place)
            write_video(file, (frame for episode in group for frame in episode[name]), fps, codec)
    features = {**episodes[0], **rows[0]}
    info = {
        "codebase_version": "v3.0",
        "total_episodes": len(records),
        "total_frames": records[-1]["dataset_to_index"],
        "total_tasks": 1,
        "chunks_size": _FILES_PER_CHUNK,
        "fps": fps,
        "splits": {"train": f"0:{len(records)}"},
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH,
        "features": {name: _description(array) for name, array in features.items()},
    }
    meta = folder / "meta"
    write_parquet(meta / "episodes/chunk-000/file-000.parquet", [pa.Table.from_pylist(records)])
    write_parquet(meta / "tasks.parquet", [pa.table({"task_index": [0], "task": [task]})])
    (meta / "info.json").write_text(json.dumps(info, indent=4), encoding="utf-8")


def write_video(
    file: Path, frames: Iterable[np.ndarray], fps: int, codec: str = DEFAULT_CODEC, gop: int = 2
) -> None:
    """Encodes RGB frames as an MP4 file, in which every `gop`th is a key frame."""
    options = {"g": str(gop), "crf": "30"}
    if codec == DEFAULT_CODEC:
        options["preset"] = "12"
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream(codec, fps, options=options)
        stream.pix_fmt = "yuv420p"
        for number, frame in enumerate(frames):
            if number == 0:
                stream.height, stream.width, _ = frame.shape
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def write_parquet(file: Path, tables: Sequence[pa.Table]) -> None:
    """Writes a Parquet file with a row group for each table."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with parquet.ParquetWriter(file, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)


def table_of(features: Features) -> pa.Table:
    """Returns a table with a column for each feature, in which each axis is a list."""
    columns = {}
    for name, array in features.items():
        column = pa.array(array.ravel())
        for size in reversed(array.shape[1:]):
            column = pa.FixedSizeListArray.from_arrays(column, size)
        columns[name] = column
    return pa.table(columns)


def _rows_of(episode: Features, episode_index: int, first_index: int, fps: int) -> Features:
    """Returns what the data file holds of an episode."""
    frame_indices = np.arange(len(next(iter(episode.values()))))
    return {
        **{name: array for name, array in episode.items() if not _is_camera(array)},
        "timestamp": (frame_indices / fps).astype(np.float32),
        "frame_index": frame_indices,
        "episode_index": np.full_like(frame_indices, episode_index),
        "index": first_index + frame_indices,
        "task_index": np.zeros_like(frame_indices),
    }


def _is_camera(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.ndim == 4 and array.shape[-1] == 3


def _description(array: np.ndarray) -> dict:
    """Returns a feature's entry in info.json."""
    if _is_camera(array):
        names = ["height", "width", "channels"]
        return {"dtype": "video", "shape": array.shape[1:], "names": names}
    return {"dtype": array.dtype.name, "shape": array.shape[1:] or [1], "names": None}
