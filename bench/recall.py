"""How often an earlier note is found again."""

import itertools
import json
import random
import re
import sqlite3
import time
from pathlib import Path

from bench.measure import stack
from fumehood.orchestrator.runs.memory import embeddings, notes


def _others(
    parts: dict[str, list[str]], count: int, chance: random.Random
) -> list[tuple[str, str]]:
    pairs = chance.sample(list(itertools.product(parts["places"], parts["chores"])), count)
    return [tuple(text.format(place) for text in chore.split(" | ")) for place, chore in pairs]


def recall() -> None:
    """30 paraphrased questions, each about one of 1,000 notes."""
    data, chance = json.loads(Path(__file__).with_name("notes.json").read_text()), random.Random(1)
    pairs = [(task, outcome) for task, outcome, _ in data["asked"]]
    pairs += _others(data, 1000 - len(pairs), chance)
    chance.shuffle(pairs)
    notes = [notes.note(str(number), *pair) for number, pair in enumerate(pairs)]
    index = sqlite3.connect(":memory:")
    index.execute("create virtual table notes using fts5(task, summary, tokenize=porter)")
    index.executemany("insert into notes values (?, ?)", pairs)

    def by_keyword(question: str) -> list[str]:
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question))
        query = "select task from notes where notes match ? order by rank limit 5"
        return [task for (task,) in index.execute(query, [words])]

    with stack() as fleet:
        memories, times = fleet.backend.memories, []

        def by_meaning(question: str) -> list[str]:
            began = time.perf_counter()
            found = embeddings.closest(memories, "bench", notes, question)[: notes.RECALLED]
            times.append(time.perf_counter() - began)
            return [note["task"] for note in found]

        for name, find in {
            "by meaning, at 5": by_meaning,
            "by keyword (BM25), at 5": by_keyword,
            "the latest ten": lambda _: [task for task, _ in pairs[-10:]],
        }.items():
            hits = sum(task in find(question) for task, _, question in data["asked"])
            print(f"{name:28}{hits} of {len(data['asked'])}")
    print(f"the first search, which embeds all: {times[0]:.1f} s; a later one: {times[-1]:.3f} s")
