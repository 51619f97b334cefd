"""Planning and submitting a script from Python."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from launcher.errors import LaunchError
from launcher.planning.plan import Plan
from launcher.runs import control
from launcher.runs import submit as submitting
from launcher.runs.api.options import Options, PathText, as_request
from launcher.runs.draft import Draft, make_draft
from launcher.runs.folder import RunFolder
from launcher.runs.lookup import find
from launcher.runs.status import Status, read_status
from launcher.runs.sweep.scores import read_rows
from launcher.runs.watch import LogReader, watch

if TYPE_CHECKING:
    from typing_extensions import Unpack


class JobPlan(Plan, kw_only=True):
    """A plan, with the text of its script."""

    script: str


class Run:
    """A run of the project, by name, folder or job id. With none of them, the latest."""

    def __init__(self, reference: PathText | None = None) -> None:
        found = find(None if reference is None else str(reference))
        if not isinstance(found, RunFolder):
            raise LaunchError(
                f"{found.name} is a sweep.", f'Name one of its trials, such as "{found.name}/0".'
            )
        self._folder = found
        self.name, self.dir = self._folder.name, self._folder.path

    @property
    def job_id(self) -> str | None:
        """Slurm's id for it. A local run has none."""
        return self._folder.read_record().job_id

    def status(self) -> Status:
        return read_status(self._folder)

    def wait(self, timeout: float | None = None) -> Status:
        """The status once it has ended, well or not. A TimeoutError leaves it running."""
        began = time.monotonic()
        for status in watch(self._folder):
            if timeout is not None and not status.ended and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{self.name} is still {status.state} after {timeout:g} s.")
        return status

    def logs(self, rank: int | None = None) -> str:
        """What the job, or one rank, has printed so far."""
        return "".join(LogReader(self._folder.log_of_existing(rank)).read())

    def metrics(self) -> list[dict[str, Any]]:
        """The rows that the Trainer and `launcher.log` have written so far, oldest first."""
        return read_rows(self._folder)

    def cancel(self) -> bool:
        """False if it had already ended."""
        return control.cancel(self._folder)

    def __repr__(self) -> str:
        return f"Run({self.name!r})"


def plan(
    script: PathText | None = None,
    args: Sequence[object] | None = None,
    *,
    module: str | None = None,
    **options: Unpack[Options],
) -> JobPlan:
    """What `submit` would ask for, as `launch submit --dry-run` shows it. It writes nothing."""
    request = as_request({"script": script, "args": args, "module": module, **options}, "launcher.plan()")
    draft = make_draft(request, dry_run=True)
    return JobPlan(**msgspec.structs.asdict(draft.plan), script=draft.script)


def submit(
    script: PathText | None = None,
    args: Sequence[object] | None = None,
    *,
    module: str | None = None,
    **options: Unpack[Options],
) -> Run:
    """Start a script as `launch submit` does, and return at once. A refusal is a LaunchError."""
    request = as_request({"script": script, "args": args, "module": module, **options}, "launcher.submit()")
    draft = make_draft(request)
    submitting.confirm(draft)
    pass_on_warnings(draft)
    return Run(submitting.submit(draft).path)


def pass_on_warnings(draft: Draft) -> None:
    for warning in draft.plan.warnings:
        warnings.warn(warning, stacklevel=3)
