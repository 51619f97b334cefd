"""A node's samples on disk. However long the job, they stay few: the older the run, the coarser its rows."""

import json
from pathlib import Path
from typing import Any

from launcher.files import write_atomically

Row = dict[str, Any]
FORMAT = 1
MOST_ROWS = 600


class History:
    def __init__(self, folder: Path, attempt: int, node: int) -> None:
        self._file = folder / f"attempt-{attempt}-node-{node}.jsonl"
        self._latest = folder / f"latest-{node}.json"
        self._rows: list[Row] = []
        self._pending: list[Row] = []
        self._samples_a_row = 1

    def add(self, sample: Row) -> None:
        self._pending.append(sample)
        self._file.parent.mkdir(exist_ok=True)
        if len(self._pending) >= self._samples_a_row:
            self._rows.append(merge(self._pending))
            self._pending = []
            self._save()
        write_atomically(self._latest, _line(sample))

    def _save(self) -> None:
        if len(self._rows) < MOST_ROWS:
            with open(self._file, "a", encoding="utf-8") as file:
                file.write(_line(self._rows[-1]))
            return
        self._rows = [merge(self._rows[start : start + 2]) for start in range(0, len(self._rows), 2)]
        self._samples_a_row *= 2
        write_atomically(self._file, "".join(map(_line, self._rows)))


def merge(rows: list[Row]) -> Row:
    """One row for several: the mean of each rate, and the peak of each amount of memory."""
    merged = rows[-1] | {"seconds": sum(row["seconds"] for row in rows)}
    for part, key in (("gpus", "uuid"), ("ranks", "rank")):
        entries: dict[Any, list[tuple[Row, float]]] = {}
        for row in rows:
            for entry in row[part]:
                entries.setdefault(entry[key], []).append((entry, row["seconds"]))
        merged[part] = [{name: _combine(name, same) for name in same[-1][0]} for same in entries.values()]
    return merged


def _combine(name: str, entries: list[tuple[Row, float]]) -> Any:
    known = [(entry[name], seconds) for entry, seconds in entries if entry.get(name) is not None]
    if not known:
        return None
    if name.endswith("_mb"):
        return max(value for value, _ in known)
    if isinstance(known[-1][0], float):
        return sum(value * seconds for value, seconds in known) / sum(seconds for _, seconds in known)
    return known[-1][0]


def _line(row: Row) -> str:
    return json.dumps(_rounded(row), separators=(",", ":")) + "\n"


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return round(value, 2) if isinstance(value, float) else value
