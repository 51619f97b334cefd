"""Noticing a script whose ranks never form a process group, and so train separate copies."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import attempt

PATIENCE_S = 300
_HOME_OF_INIT = "torch.distributed.distributed_c10d"


def install() -> None:
    if os.environ.get("RANK") == "0" and os.environ["WORLD_SIZE"] != "1":
        sys.meta_path.insert(0, _Watcher())


def warn_if_ungrouped(ended: bool) -> None:
    ranks = os.environ.get("WORLD_SIZE", "1")
    if ranks != "1" and "grouped" not in attempt.names():
        when = "never formed a process group" if ended else "has formed no process group after 5 minutes"
        attempt.say(
            f"warning: the script {when}, so its {ranks} ranks are {ranks} separate copies. "
            "Use --no-torchrun for one process with all the GPUs, or see the manual's migrating.md."
        )


class _Watcher:
    """Wraps `init_process_group` if and when the script imports torch."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _HOME_OF_INIT:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(_load_and_wrap, loader.exec_module)
        return spec


def _load_and_wrap(load: Any, module: ModuleType) -> None:
    load(module)
    original, marker = module.init_process_group, attempt.folder() / "grouped"

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        attempt.mark(marker)
        return original(*args, **kwargs)

    module.__dict__["init_process_group"] = init_process_group
