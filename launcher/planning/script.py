"""A plan becomes the text of an sbatch script."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from launcher import __version__
from launcher.errors import LaunchError
from launcher.planning.directives import format_directives
from launcher.planning.plan import Plan
from launcher.planning.request import Request
from launcher.planning.templates import render


@dataclass(frozen=True, kw_only=True)
class Places:
    """Where the job finds things."""

    run_dir: Path
    job_name: str | None = None  # where it is not the folder's
    workdir: Path
    launcher_python: str
    active_python: str
    code_root: Path | None = None  # the folder that the snapshot is a copy of
    code_dir: Path | None = None
    secret_names: list[str] = field(default_factory=list)  # variables that travel outside the script

    @property
    def active_bin(self) -> str:
        return os.path.dirname(self.active_python)


def render_script(plan: Plan, request: Request, places: Places) -> str:
    uniform = len(set(plan.ranks)) == 1
    run_dir = places.run_dir
    directives = (
        {} if plan.local else job_directives(plan, places.job_name or run_dir.name, run_dir / "job.log")
    )
    target = ["-m", request.module] if request.module else [request.script]
    return render(
        "job.sbatch.j2",
        version=__version__,
        plan=plan,
        request=request,
        places=places,
        directives=format_directives(directives),
        ranks=plan.ranks[0] if uniform else ",".join(map(str, plan.ranks)),
        torchrun=request.torchrun is not False,
        command=[*target, *(request.args or [])],
    )


def job_directives(plan: Plan, name: str, log: Path) -> dict[str, str | None]:
    if "\\" in str(log):
        raise LaunchError(
            f"Slurm cannot write a log under {log.parent.parent}, because the path has a backslash.",
            "Rename the folder, or set runs_dir in launch.toml.",
        )
    return {"job-name": name, **dict(plan.directives), "output": log_pattern(log), "open-mode": "append"}


def log_pattern(path: Path) -> str:
    return str(path).replace("%", "%%")
