"""A run's folder: its record and its attempts."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from launcher.errors import LaunchError, newer_format
from launcher.files import read_json, write_atomically
from launcher.planning.plan import Plan
from launcher.planning.request import Request

FORMAT = 1
RECORD = "run.json"
SWEEP_RECORD = "sweep.json"
T = TypeVar("T")


class Record(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    created: float
    workdir: str
    request: Request
    plan: Plan
    active_python: str
    secret_names: list[str] = []
    code_root: str | None = None
    code_dir: str | None = None  # where it is not the run's own code/
    git: dict[str, Any] | None = None
    job_id: str | None = None
    pid: int | None = None  # of a local run's shell, on `host`
    pool_pid: int | None = None  # of the process that will start this trial of a local sweep
    host: str | None = None
    resumed: float | None = None
    first_attempt: int = 0  # of the latest submit or resume
    ended_as: str | None = None  # Slurm's last word, kept because it forgets

    @property
    def ranks(self) -> int:
        return 1 if self.request.torchrun is False else self.plan.gpus

    def forget_start(self, attempts: int) -> None:
        """Before the script is started anew, after `attempts` earlier starts."""
        self.first_attempt = attempts
        self.job_id = self.pid = self.pool_pid = self.host = self.ended_as = None


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def name(self) -> str:
        """What commands take: `SWEEP/NUMBER` for a trial."""
        is_trial = self.path.name.isdigit() and os.path.exists(self.path.parent / SWEEP_RECORD)
        return f"{self.path.parent.name}/{self.path.name}" if is_trial else self.path.name

    @property
    def script(self) -> Path:
        return self.path / "job.sbatch"

    def log(self, rank: int | None = None) -> Path:
        return self.path / "job.log" if rank is None else self.path / "logs" / f"rank-{rank}.log"

    def log_size(self) -> int:
        return self.log().stat().st_size if self.log().exists() else 0

    def log_tail(self, size: int) -> str:
        try:
            with open(self.log(), "rb") as log:
                log.seek(max(0, self.log_size() - size))
                return log.read().decode(errors="replace")
        except OSError:
            return ""

    def log_of_existing(self, rank: int | None) -> Path:
        if (
            rank is not None
            and not self.log(rank).exists()
            and rank not in range(ranks := self.read_record().ranks)
        ):
            raise LaunchError(f"{self.name} has no rank {rank}.", f"Its ranks are 0 to {ranks - 1}.")
        return self.log(rank)

    def read_record(self) -> Record:
        fix = f"If its job is still in the queue, end it with: scancel --user=$USER --name={self.path.name}"
        return read_stored(self.path / RECORD, Record, if_damaged=fix)

    def write_record(self, record: Record) -> None:
        store(self.path / RECORD, record)

    def job_ids(self) -> set[str | None]:
        files = [self.path / RECORD, *self.path.glob("attempts/*/start.json")]
        return {read_json(path).get("job_id") for path in files}

    def attempt_count(self) -> int:
        try:
            return sum(name.isdigit() for name in os.listdir(self.path / "attempts"))
        except FileNotFoundError:
            return 0

    def attempt(self, number: int) -> Path:
        return self.path / "attempts" / str(number)

    def last_attempt(self) -> Path:
        """It does not exist before the first start."""
        return self.attempt(self.attempt_count() - 1)

    def exits(self) -> list[dict[str, Any]]:
        """How each rank of the last attempt ended."""
        return list(filter(None, map(read_json, self.last_attempt().glob("exit-*.json"))))


def read_stored(path: Path, kind: type[T], if_damaged: str) -> T:
    content = read_json(path)
    if content.get("format", FORMAT) != FORMAT:
        raise newer_format(path.parent, content["format"], FORMAT)
    try:
        return msgspec.convert(content, kind)
    except msgspec.ValidationError:
        raise LaunchError(f"{path} is {'damaged' if path.exists() else 'gone'}.", if_damaged) from None


def store(path: Path, record: msgspec.Struct) -> None:
    write_atomically(path, json.dumps(msgspec.to_builtins(record), indent=1) + "\n")
