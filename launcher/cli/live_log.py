"""A growing log on the terminal, with the Trainer's progress as a bar beneath it."""

import shutil
import sys
import time
from pathlib import Path
from typing import TextIO

from launcher.files import read_json
from launcher.runs.progress import describe_progress
from launcher.runs.watch import LogReader
from launcher.terminal import printable_log

_BAR_WIDTH = 20


class LiveLog:
    def __init__(self, log: Path, progress: Path, stream: TextIO | None, offset: int = 0) -> None:
        self._reader, self._progress, self._stream = LogReader(log, offset), progress, stream
        self._bar, self._at_line_start, self._since = "", True, time.time()

    def __enter__(self) -> "LiveLog":
        return self

    def __exit__(self, *error: object) -> None:
        self._draw("")

    def update(self) -> None:
        for text in self._reader.read() if self._stream else ():
            self._draw("")
            self._write(text)
        if sys.stderr.isatty() and self._at_line_start:
            self._draw(self._progress_line())

    def _write(self, text: str) -> None:
        assert self._stream
        self._stream.write(printable_log(text) if self._stream.isatty() else text)
        self._stream.flush()
        self._at_line_start = text.endswith("\n")

    def _progress_line(self) -> str:
        progress = read_json(self._progress)
        if not progress.get("steps") or progress.get("phase") == "done" or progress["time"] < self._since:
            return ""
        filled = _BAR_WIDTH * (progress.get("step") or 0) // progress["steps"]
        line = f"[{'#' * filled:-<{_BAR_WIDTH}}] {describe_progress(progress)}"
        return line[: shutil.get_terminal_size().columns - 1]

    def _draw(self, bar: str) -> None:
        if bar != self._bar:
            self._bar = bar
            print(f"\r\x1b[K{bar}", end="", file=sys.stderr, flush=True)
