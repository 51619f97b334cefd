"""Profile files: where they are, how one extends another, and what makes one invalid."""

import os
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError, choices
from launcher.files import manual, shipped
from launcher.planning.cluster import Cluster, Detect
from launcher.planning.request import Request, validate
from launcher.runs import toml_file
from launcher.runs.project import user_config_dir
from launcher.units import parse_duration, parse_megabytes

Table = dict[str, Any]
_DEFAULTS_AT_THE_TOP = ("account", "qos", "partition")


def user_folder() -> Path:
    return user_config_dir() / "clusters"


def user_profiles() -> dict[str, Path]:
    return _profiles_in(user_folder())


def shipped_profiles() -> dict[str, Path]:
    return _profiles_in(shipped("cluster_configs"))


def find_profile(name: str, beside: Path | None = None) -> Path:
    """A path, or a name. The user's hides a shipped one, except from a profile that extends its namesake."""
    if toml_file.is_path(name):
        return (beside.parent if beside else Path()) / os.path.expanduser(name)
    own = {key: path for key, path in user_profiles().items() if not (beside and path.samefile(beside))}
    known, wanted = shipped_profiles() | own, _key(name)
    by_word = [key for key in known if wanted in key.split("-")]  # sporc for rit-sporc
    if wanted not in known and len(by_word) != 1:
        extended = f", which {beside} extends" if beside else ""
        raise LaunchError(f'there is no cluster profile "{name}"{extended}.', choices(name, known))
    return known.get(wanted) or known[by_word[0]]


def read_profile(path: Path) -> Cluster:
    table = _read(path, ())
    if table == {"defaults": {}}:
        raise LaunchError(f"{path} is an empty profile.", f"Fill it in ({manual('clusters')}), or remove it.")
    cluster = toml_file.convert({"name": path.stem} | table, Cluster, path)
    with toml_file.naming(path):
        _validate(cluster)
    return cluster


def read_signs(path: Path) -> Detect | None:
    """A shipped profile's `detect`, at less cost than the whole: every submit looks at them all."""
    signs = toml_file.read_table(path).get("detect")
    return Detect(**signs) if signs else None


def _profiles_in(folder: Path) -> dict[str, Path]:
    files = [
        path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() == ".toml" and path.is_file()
    ]
    return {_key(path.stem): path for path in files}


def _key(name: str) -> str:
    return name.lower().replace("_", "-").replace(" ", "-")


def _read(path: Path, extended_by: tuple[Path, ...]) -> Table:
    if path.resolve() in extended_by:
        raise LaunchError(f"{path} extends itself, directly or through others.", "Remove one `extends`.")
    table = toml_file.read_table(path)
    base = table.pop("extends", None)
    defaults = {key: table.pop(key) for key in _DEFAULTS_AT_THE_TOP if key in table}
    table = toml_file.tidy(_merge({"defaults": defaults}, table), Cluster, path)
    if base is None:
        return table
    if not isinstance(base, str):
        raise LaunchError(f"extends in {path} is not one name.", 'Write it like extends = "narval".')
    inherited = _read(find_profile(base, beside=path), (*extended_by, path.resolve()))
    inherited.pop("name", None)
    return _merge(inherited, table)


def _merge(base: Table, table: Table) -> Table:
    """Tables merge key by key. Anything else replaces."""
    nested = {
        k: _merge(base[k], v)
        for k, v in table.items()
        if isinstance(v, dict) and isinstance(base.get(k), dict)
    }
    return base | table | nested


def _validate(cluster: Cluster) -> None:
    validate(cluster.defaults, in_file=True)
    validate(Request(env=cluster.env, setup=cluster.setup))
    for name, partition in cluster.partitions.items():
        validate(Request(env=partition.env, setup=partition.setup))
        for limits in (partition, *partition.qos_limits.values()):
            if limits.max_time is not None and parse_duration(limits.max_time, f"{name}'s max_time") < 60:
                raise LaunchError(f"{name}'s max_time is under a minute.", "Write it like 30m, 4h or 2d.")
            for size in filter(None, [limits.max_mem_per_node, limits.max_mem_per_cpu]):
                parse_megabytes(size, f"{name}'s memory limit")
        for size in filter(None, (shape.memory for shape in partition.nodes)):
            parse_megabytes(size, f"{name}'s memory")
