"""Reading the monitors' samples."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import newer_format
from launcher.files import read_json, read_json_lines
from launcher.node.monitor.history import FORMAT
from launcher.units import format_duration

Row = dict[str, Any]
_STALE_S = 60


@dataclass(frozen=True)
class GpuNow:
    host: str
    index: int  # among the job's GPUs on that node
    name: str
    use_percent: int | None
    memory_used_mb: int | None
    memory_total_mb: int | None
    time: float

    def __str__(self) -> str:
        use = "use unknown" if self.use_percent is None else f"{self.use_percent}% busy"
        memory = f"{(self.memory_used_mb or 0) / 1024:.1f} of {(self.memory_total_mb or 0) / 1024:.0f} GiB"
        age = time.time() - self.time
        stale = f" ({format_duration(age)} ago)" if age > _STALE_S else ""
        return f"{self.host} GPU {self.index}: {use}, {memory}{stale}"


def gpu_use_now(run_dir: Path) -> list[GpuNow]:
    """The latest sample of each GPU of the latest attempt that has any."""
    rows = _latest(run_dir)
    last = max((row["attempt"] for row in rows), default=0)
    return [
        GpuNow(
            row["host"],
            index,
            gpu["name"],
            _whole(gpu["use"]),
            gpu["memory_mb"],
            gpu["total_mb"],
            row["time"],
        )
        for row in sorted(rows, key=lambda row: row["node"])
        for index, gpu in enumerate(row["gpus"])
        if row["attempt"] == last
    ]


def read_samples(run_dir: Path) -> list[Row]:
    """Every row of every attempt and node, oldest first."""
    rows = _known(row for file in run_dir.glob("telemetry/attempt-*.jsonl") for row in read_json_lines(file))
    stored = {(row["node"], row["time"]) for row in rows}
    rows += [row for row in _latest(run_dir) if (row["node"], row["time"]) not in stored]
    return sorted(rows, key=lambda row: (row["attempt"], row["time"]))


def memory_mb(row: Row) -> int:
    """Of a node's ranks, with their workers."""
    return sum(rank["memory_mb"] for rank in row["ranks"])


def peak_memory_mb(run_dir: Path, attempt: int) -> int:
    return max((memory_mb(row) for row in read_samples(run_dir) if row["attempt"] == attempt), default=0)


def _latest(run_dir: Path) -> list[Row]:
    return _known(map(read_json, run_dir.glob("telemetry/latest-*.json")))


def _known(rows: Iterable[Row]) -> list[Row]:
    whole = [row for row in rows if "format" in row]
    for row in whole:
        if row["format"] != FORMAT:
            raise newer_format("this run's telemetry", row["format"], FORMAT)
    return whole


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)
