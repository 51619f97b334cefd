"""Everything about a job that can be settled without writing anything. A dry run ends here."""

import itertools
import os
import re
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.errors import LaunchError
from launcher.planning.plan import Plan
from launcher.planning.planner import make_plan
from launcher.planning.request import Request
from launcher.planning.script import Places, render_script
from launcher.planning.stand_in import with_names_from
from launcher.runs import environment, local, packages, payload, snapshot
from launcher.runs.clusters import GENERIC, resolve_cluster
from launcher.runs.project import find_project, working_directory
from launcher.slurm import commands

_SELDOM_SHARED = ("/tmp", "/var/tmp", "/dev/shm")


@dataclass(frozen=True)
class Draft:
    request: Request
    plan: Plan
    places: Places
    secrets: dict[str, str]

    @property
    def script(self) -> str:
        return render_script(self.plan, self.request, self.places)

    def at(self, run_dir: Path) -> "Draft":
        return replace(self, places=replace(self.places, run_dir=run_dir))

    def __repr__(self) -> str:
        return f"Draft({self.plan.summary()})"  # never the secrets


def make_draft(flags: Request, dry_run: bool = False) -> Draft:
    payload.refuse_misplaced_gpus(flags)
    project, workdir = find_project(), working_directory()
    request, plan, secrets = plan_request(project.under(flags), dry_run)
    active = environment.active_python()
    payload.check_payload(request, packages.known_python(request, plan, active))
    plan.warnings += payload.payload_warnings(request, plan)
    places = Places(
        run_dir=free_run_dir(Path(request.runs_dir or project.runs_dir), request),
        workdir=workdir,
        launcher_python=sys.executable,
        active_python=active,
        code_root=None if request.snapshot is False else snapshot.code_root(request, project.root, workdir),
        secret_names=list(secrets),
    )
    if not (plan.local or dry_run) and any(map(places.run_dir.is_relative_to, _SELDOM_SHARED)):
        plan.warnings.append(
            f"compute nodes seldom see {places.run_dir.parent}. If they do not, the job fails with no log."
        )
    return Draft(request, plan, places, secrets)


def plan_request(request: Request, dry_run: bool) -> tuple[Request, Plan, dict[str, str]]:
    """The request as it is stored, its plan for Slurm or this machine, and the secrets taken out of it."""
    fell_back = not request.local and not dry_run and _must_fall_back(request)
    request.local = bool(request.local or fell_back)
    cluster = None
    if not request.local:
        cluster = resolve_cluster(request.cluster, dry_run)
        request.account = request.account or os.environ.get("SBATCH_ACCOUNT")  # some sites advise setting it
        request = request.over(cluster.defaults)
        if cluster.name == GENERIC and not request.cluster:
            cluster = with_names_from(request, cluster)
    elif request.cluster:
        resolve_cluster(request.cluster, dry_run=True)  # a rehearsal should catch a wrong name too
    secrets = environment.take_secrets(request)
    if (missing := _find_programs(request)) and not dry_run:
        raise missing
    plan = make_plan(request, cluster) if cluster else local.plan_here(request)
    if missing:  # a dry run may be for another machine
        plan.warnings.append(str(missing))
    if fell_back:
        plan.warnings.insert(
            0, "Slurm is not set up here, so this runs locally (local_fallback in launch.toml)."
        )
    return request, plan, secrets


def free_run_dir(runs_dir: Path, request: Request) -> Path:
    """`NAME`, then `NAME-2`, for a name that the user gave. Otherwise `SCRIPT-1`, `SCRIPT-2` and so on."""
    stem = request.module.rpartition(".")[2] if request.module else Path(request.script or "").stem
    base = request.name or re.sub(r"[^\w.+-]+", "_", stem).lstrip(".+-")[:50] or "run"
    taken = set(os.listdir(runs_dir)) if os.path.isdir(runs_dir) and os.access(runs_dir, os.R_OK) else set()
    if request.name and base not in taken:
        return runs_dir / base
    numbers = (re.fullmatch(rf"{re.escape(base)}-(\d{{1,9}})", name) for name in taken)
    last = max(itertools.chain([int(bool(request.name))], (int(match[1]) for match in numbers if match)))
    return runs_dir / f"{base}-{last + 1}"


def _must_fall_back(request: Request) -> bool:
    if commands.configured():
        return False
    if not request.local_fallback:
        raise LaunchError(
            "Slurm is not set up here: there is no working sbatch.",
            "Submit from a login node, run on this machine with --local, or see the script with --dry-run.",
        )
    return True


def _find_programs(request: Request) -> LaunchError | None:
    """Makes their paths absolute. Returns the refusal for one that is not here."""
    if request.container:
        if "://" not in request.container:
            request.container = os.path.abspath(os.path.expanduser(request.container))
            if not os.path.exists(request.container):
                return LaunchError(f"there is no container image {request.container}.", "Check --container.")
    elif request.python and ("/" in request.python or not request.setup):
        if not (found := shutil.which(os.path.expanduser(request.python))):
            return LaunchError(
                f"--python {request.python} is not a program here.", "Give the path of ENV/bin/python."
            )
        request.python = os.path.abspath(found)  # not resolved: a venv's python is a link out of it
    return None
