"""A folder's `metrics.jsonl` and `progress.json`, and the count of the fits that wrote to it."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher import metrics
from launcher.files import read_json_lines, write_atomically


class Journal:
    """One for each folder and process, so that the Trainers of a k-fold script number their fits in turn."""

    def __init__(self, folder: Path) -> None:
        self.fit = 0
        self.earlier_steps = 0  # trackers need a step that keeps growing from one fit to the next
        self._metrics = folder / "metrics.jsonl"
        self._progress = folder / "progress.json"
        self._earlier_evaluations: list[dict[str, Any]] | None = None

    def add(self, kind: str, values: Mapping[str, Any]) -> None:
        row = metrics.for_json(dict(values))
        if kind == "eval" and self._is_repeat(row):
            return
        stamp = metrics.stamp(kind=kind) | ({} if kind == "eval" else {"fit": self.fit})
        with open(self._metrics, "a", encoding="utf-8") as file:
            file.write(json.dumps(stamp | row | stamp, default=str) + "\n")

    def show_progress(self, values: Mapping[str, Any]) -> None:
        write_atomically(self._progress, json.dumps(metrics.stamp() | metrics.for_json(dict(values))))

    def rewind(self, trained: int, evaluated: int) -> None:
        """Forget this fit's rows for steps that will be run again, and any line that a kill cut short."""
        last = {"train": trained, "val": evaluated}
        rows = list(read_json_lines(self._metrics))
        kept = [
            row
            for row in rows
            if row.get("kind") not in last or row.get("fit") != self.fit or row["step"] <= last[row["kind"]]
        ]
        if len(kept) < len(rows) or (self._metrics.exists() and self._metrics.read_bytes()[-1:] not in b"\n"):
            write_atomically(self._metrics, "".join(json.dumps(row) + "\n" for row in kept))

    def _is_repeat(self, row: dict[str, Any]) -> bool:
        """A restarted script evaluates its finished fits again."""
        if self._earlier_evaluations is None:
            self._earlier_evaluations = [r for r in read_json_lines(self._metrics) if r.get("kind") == "eval"]
        for earlier in self._earlier_evaluations:
            if all(earlier.get(name) == value for name, value in row.items()):
                self._earlier_evaluations.remove(earlier)
                return True
        return False


journal_of = functools.cache(Journal)
