"""The project around the working directory, and the settings that it and the user have stored."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import LaunchError
from launcher.planning.request import Request, validate, validate_units
from launcher.runs import toml_file

CONFIG_NAME = "launch.toml"


@dataclass(frozen=True)
class Project:
    root: Path  # the nearest folder with a launch.toml, else the working directory
    files: dict[Path, Request]  # launch.toml, then the user's config

    @property
    def settings(self) -> Request:
        return functools.reduce(Request.over, self.files.values())

    @property
    def runs_dir(self) -> Path:
        return Path(self.settings.runs_dir or self.root / "runs")

    def under(self, flags: Request) -> Request:
        """The whole request. A bad value that comes from a file is refused in that file's terms."""
        request = flags.over(self.settings)
        try:
            _validate(request)
        except LaunchError:
            _validate(flags)
            for path, settings in self.files.items():
                with toml_file.naming(path):
                    _validate(settings, in_file=True)
            raise
        return request


def find_project() -> Project:
    here = working_directory()
    root = next((folder for folder in (here, *here.parents) if os.path.isfile(folder / CONFIG_NAME)), here)
    files = {path: _read(path) for path in (root / CONFIG_NAME, user_config_dir() / "config.toml")}
    return Project(root, files)


def working_directory() -> Path:
    try:
        return Path.cwd()
    except OSError:
        raise LaunchError("the working directory no longer exists.", "cd to the project again.") from None


def user_config_dir() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "launch"


def _validate(request: Request, in_file: bool = False) -> None:
    validate(request, in_file)
    validate_units(request, in_file)


def _read(path: Path) -> Request:
    if not os.path.exists(path):
        return Request()
    settings = toml_file.convert(toml_file.read_table(path), Request, path)

    def from_file(value: str) -> str:
        return os.path.abspath(path.parent / os.path.expanduser(value))

    if settings.script:
        settings.script = os.path.relpath(from_file(settings.script))
    if settings.runs_dir:
        settings.runs_dir = from_file(os.path.expandvars(settings.runs_dir))
    if settings.python and "/" in settings.python:
        settings.python = from_file(settings.python)
    if settings.cluster and toml_file.is_path(settings.cluster):
        settings.cluster = from_file(settings.cluster)
    if settings.container and "://" not in settings.container:
        settings.container = from_file(settings.container)
    return settings
