"""Makes up the images, sounds and videos that the media examples read.

pip install pillow soundfile av
python examples/make_media.py   # writes sample_data/ in the current folder
"""

import json
from pathlib import Path

import av
import numpy as np
import soundfile
import torch
from PIL import Image

COLOURS = {"blue": (40, 60, 200), "green": (40, 180, 60), "red": (200, 40, 40)}
NOTES = {"low": 220, "middle": 660, "high": 1760}
RATE, FRAMES_A_SECOND = 8000, 10


def picture(draw, colour, height, width):
    return (np.array(COLOURS[colour]) + draw.integers(-40, 40, (height, width, 3))).astype(np.uint8)


def write_images(folder, draw):
    for split, counts in {"train": (150, 40, 10), "val": (7, 7, 7)}.items():
        for colour, count in zip(COLOURS, counts, strict=True):
            (folder / split / colour).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                pixels = picture(draw, colour, *draw.integers(48, 128, 2))
                Image.fromarray(pixels).save(folder / split / colour / f"{number}.jpg")
    (folder / "val" / "red" / "broken.jpg").write_bytes(b"A download that failed.")


def write_speech(folder, draw):
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    with open(folder / "manifest.jsonl", "w") as manifest:
        for number, word in enumerate(draw.choice(list(NOTES), 300)):
            times = np.arange(int(draw.uniform(0.3, 2.5) * RATE)) / RATE
            sound = 0.5 * np.sin(2 * np.pi * NOTES[word] * times) + draw.normal(0, 0.1, len(times))
            soundfile.write(folder / "clips" / f"{number}.flac", sound.clip(-1, 1), RATE)
            print(
                json.dumps({"audio": f"clips/{number}.flac", "duration": len(times) / RATE, "text": word}),
                file=manifest,
            )


def write_videos(folder, draw, videos=12, size=64):
    """Each is 8 clips of one second."""
    (folder / "features").mkdir(parents=True, exist_ok=True)
    clips = []
    for number in range(videos):
        with av.open(folder / f"{number}.mp4", "w") as container:
            stream = container.add_stream("mpeg4", FRAMES_A_SECOND, width=size, height=size, gop_size=FRAMES_A_SECOND)
            for second, colour in enumerate(draw.choice(list(COLOURS), 8).tolist()):
                for _ in range(FRAMES_A_SECOND):
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(draw, colour, size, size))))
                features = f"features/{number}-{second}.pt"
                torch.save(torch.from_numpy(draw.normal(size=16).astype(np.float32)), folder / features)
                clips.append({"video": f"{number}.mp4", "start": second, "features": features, "label": colour})
            container.mux(stream.encode())
    (folder / "annotations.json").write_text(json.dumps({"version": 1, "clips": clips}))


if __name__ == "__main__":
    for name, write in {"images": write_images, "speech": write_speech, "videos": write_videos}.items():
        write(Path("sample_data", name), np.random.default_rng(0))
    print(f"wrote {Path('sample_data').absolute()}")
