"""Makes up the small data sets that the examples' configs read.

python examples/make_data.py   # writes sample_data/ in the current folder
"""

import csv
import json
import random
from pathlib import Path

import numpy as np

ENGLISH = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
GERMAN = ["null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"]
TOPICS = {"food": ["bread", "soup", "apples"], "sport": ["tennis", "rowing", "goals"], "weather": ["rain", "fog"]}
OPENINGS = ["I have a question about", "Tell me more about", "Yesterday we talked about", "Nobody here likes"]


def main() -> None:
    folder, draw, numbers = Path("sample_data"), random.Random(0), np.random.default_rng(0)
    folder.mkdir(exist_ok=True)

    def write(name, lines):
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def sentence(topic):
        return f"{draw.choice(OPENINGS)} {draw.choice(TOPICS[topic])}"

    with open(folder / "topics-train.csv", "w", newline="") as file:
        rows = [(sentence(topic), topic) for topic in draw.choices(list(TOPICS), k=1000)]
        csv.writer(file).writerows([("text", "category"), *rows])
    for split, count in {"train": 1000, "val": 101}.items():
        digits = [draw.choices(range(10), k=draw.randint(1, 12)) for _ in range(count)]
        for language, words in {"en": ENGLISH, "de": GERMAN}.items():
            write(f"numbers-{split}.{language}", (" ".join(words[digit] for digit in line) for line in digits))
        features = numbers.normal(size=(count, 8)).astype(np.float32)
        np.savez(folder / f"points-{split}.npz", x=features, y=features @ np.linspace(-1, 1, 8, dtype=np.float32))
    write("prose.jsonl", (json.dumps({"text": f"{sentence(topic)}."}) for topic in draw.choices(list(TOPICS), k=1000)))
    write("sums.txt", (f"{a} + {b} = {a + b}" for a in range(20) for b in range(20)))
    write("prompts.jsonl", (json.dumps({"prompt": sentence(topic)}) for topic in draw.choices(list(TOPICS), k=21)))
    stories = [
        " ".join(f"{sentence(topic)}." for _ in range(draw.randint(2, 40)))
        for topic in draw.choices(list(TOPICS), k=100)
    ]
    write("stories.jsonl", (json.dumps({"text": story}) for story in stories))
    (folder / "tokens").mkdir(exist_ok=True)
    for split, some in {"train": stories[:30], "val": stories[30:35]}.items():
        np.array(list("\n".join(some).encode()), np.uint16).tofile(folder / "tokens" / f"{split}.bin")
    for name, count in {"answers": 600, "questions": 21}.items():
        pairs = [(f"{sentence(topic)}. Topic:", topic) for topic in draw.choices(list(TOPICS), k=count)]
        write(f"{name}.jsonl", (json.dumps({"prompt": prompt, "answer": topic}) for prompt, topic in pairs))
    shop, day = np.divmod(np.arange(20 * 200), 200)
    sales = numbers.normal(size=(20, 7))[shop, day % 7] + numbers.normal(0, 0.1, len(day))
    np.savez(folder / "sales.npz", shop=shop, sales=sales.astype(np.float32))
    print(f"wrote {folder.absolute()}")


if __name__ == "__main__":
    main()
