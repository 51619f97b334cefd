"""Whether the job's Python has what the job needs, where that can be known before it queues."""

import os
import re
import subprocess
from pathlib import Path

from launcher.errors import INSTALL_TRAIN, LaunchError
from launcher.files import read_text
from launcher.planning.plan import Plan
from launcher.planning.request import Request
from launcher.runs.payload import MAX_SCRIPT_MB

_IMPORTS_LIBRARY = re.compile(
    r"^(from|import) launcher\.train\b|^from launcher import [^#\n]*\btrain\b", re.M
)


def known_python(request: Request, plan: Plan, active: str) -> str | None:
    """The job's Python, unless only its set-up lines or its image can tell."""
    return None if plan.setup or request.container else request.python or active


def uses_library(request: Request, workdir: Path, certainly: bool = False) -> bool:
    """Whether the script imports `launcher.train`, or a module beside the script that the script imports.

    `certainly` leaves out indented imports, which may be optional, and files that cannot be read.
    """

    def text_of(path: Path) -> str:
        if not certainly:
            return re.sub(r"(?m)^[ \t]+", "", read_text(path, MAX_SCRIPT_MB))
        try:
            return read_text(path, MAX_SCRIPT_MB)
        except LaunchError:
            return ""

    module = (request.module or "").replace(".", "/")
    mains = [request.script] if request.script else [f"{module}.py", f"{module}/__main__.py"] * bool(module)
    for main in filter(Path.is_file, (workdir / name for name in mains)):
        text = text_of(main)
        if _IMPORTS_LIBRARY.search(text):
            return True
        names = re.findall(r"^(?:from|import)\s+\.?(\w[\w.]*)", text, re.MULTILINE)
        folders = (main.parent, workdir)
        beside = dict.fromkeys(
            folder / f"{name.replace('.', '/')}.py" for name in names for folder in folders
        )
        if any(_IMPORTS_LIBRARY.search(text_of(path)) for path in beside if path.is_file()):
            return True
    return False


def check_packages(request: Request, python: str, workdir: Path) -> None:
    """Looks for them without importing, which would take seconds."""
    trains = uses_library(request, workdir, certainly=True)
    needed = ["torch"] * (request.torchrun is not False) + ["launcher", "safetensors"] * trains
    look = "import importlib.util as u, sys; print(*[n for n in sys.argv[1:] if not u.find_spec(n)])"
    try:
        done = subprocess.run(
            [python, "-c", look, *needed],
            env=os.environ | request.env,
            cwd=workdir,
            capture_output=True,
            text=True,
        )
    except OSError:
        return  # built for the compute nodes' processors
    if done.returncode == 0 and (missing := done.stdout.split()) and missing[0] in needed:
        install = INSTALL_TRAIN if trains else "-m pip install torch"
        raise LaunchError(
            f"the job's Python, {python}, has no {missing[0]}.",
            "Activate the environment that has it, or name that with --python or --setup.\n"
            f"Or install it: {python} {install}",
        )
