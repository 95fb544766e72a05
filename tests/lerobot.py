"""Writes small datasets in LeRobot's format. A picture's shade of grey says which frame it is."""

import io
import json
import os

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

RATE, SIDE = 30, 64
TASKS = ("open the drawer", "close the drawer")
PATHS = {
    False: (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    True: (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def shade(episode, step, camera=0):
    return (20 + 50 * episode + 10 * step + 100 * camera) % 250


def ramp(episode, step):
    """The gripper closes at step 2."""
    return [0.5 * step, episode, -1.0 * step, float(step >= 2)]


def write_dataset(
    folder,
    version="v3.0",
    *,
    codec=None,
    cameras=("observation.images.front",),
    lengths=(5, 4, 3),
    names=("x", "y", "z", "gripper"),
    action=ramp,
    state=lambda episode, step: [episode, step, 0.25, 1.0],
    task=lambda episode, step: episode % 2,
    tasks=TASKS,
    grey=shade,
):
    """Without a codec the pictures are embedded. Two episodes share a file in v3.0, and a chunk in v2."""
    packed = version == "v3.0"
    data_path, video_path = PATHS[packed]
    vectors = {"action": action} | ({"observation.state": state} if state else {})
    tables, videos, episodes = {}, {}, []
    for episode, length in enumerate(lengths):
        place = {"episode_index": episode, "episode_chunk": episode // 2}
        record = {"episode_index": episode, "length": length}
        if packed:
            place = {"chunk_index": 0, "file_index": episode // 2}
            record |= {f"data/{name}": value for name, value in place.items()}
        rows = [
            {"episode_index": episode, "frame_index": step, "task_index": task(episode, step)}
            | {"timestamp": np.float32(step / RATE)}
            | {key: np.float32(make(episode, step)).squeeze().tolist() for key, make in vectors.items()}
            for step in range(length)
        ]
        for camera, key in enumerate(cameras):
            shades = [grey(episode, step, camera) for step in range(length)]
            if codec is None:
                for row, value in zip(rows, shades, strict=True):
                    row[key] = {"bytes": _png(value), "path": "frame.png"}
                continue
            video = videos.setdefault(video_path.format(video_key=key, **place), [])
            span = {"from_timestamp": len(video) / RATE, "to_timestamp": (len(video) + length) / RATE}
            record |= {f"videos/{key}/{name}": value for name, value in (place | span).items() if packed}
            video += shades
        tables.setdefault(data_path.format(**place), []).extend(rows)
        episodes.append(record)
    for name, rows in tables.items():
        write_rows(folder / name, rows)
    for name, shades in videos.items():
        write_video(folder / name, shades, codec)

    features = {key: {"dtype": "video" if codec else "image", "shape": [SIDE, SIDE, 3]} for key in cameras}
    features |= {key: {"dtype": "float32", "shape": [len(make(0, 0))]} for key, make in vectors.items()}
    features["action"]["names"] = names
    info = {"codebase_version": version, "fps": RATE, "chunks_size": 2, "features": features}
    info |= {"total_episodes": len(lengths), "total_frames": sum(lengths), "data_path": data_path}
    meta = folder / "meta"
    meta.mkdir()
    (meta / "info.json").write_text(json.dumps(info | {"video_path": video_path if codec else None}))
    listed = [{"task_index": n, "__index_level_0__" if packed else "task": t} for n, t in enumerate(tasks)]
    if packed:
        write_rows(meta / "tasks.parquet", listed)
        write_rows(meta / "episodes/chunk-000/file-000.parquet", episodes)
    else:
        for name, records in (("tasks", listed), ("episodes", episodes)):
            (meta / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


def write_video(path, shades, codec="libx264"):
    path.parent.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("SVT_LOG", "1")  # errors only
    options = {"libsvtav1": {"preset": "12", "crf": "10", "svtav1-params": "lp=1"}, "libx264": {"qp": "5"}}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, RATE, options[codec], width=SIDE, height=SIDE, pix_fmt="yuv420p")
        for value in shades:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.full((SIDE, SIDE, 3), value, np.uint8)))
            )
        container.mux(stream.encode(None))


def _png(value):
    file = io.BytesIO()
    Image.new("RGB", (SIDE, SIDE), (value,) * 3).save(file, "PNG")
    return file.getvalue()
