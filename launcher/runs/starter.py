"""`launch init`: a starter project that overwrites nothing."""

from pathlib import Path

from launcher.errors import LaunchError
from launcher.planning.templates import render
from launcher.runs.project import CONFIG_NAME


def write_starter(folder: Path) -> list[str]:
    """The names of the files written."""
    has_code = any(next(folder.glob(pattern), None) for pattern in ("*.py", "pyproject.toml", "[!.]*/*.py"))
    script = "train.py" if not has_code or (folder / "train.py").exists() else None
    written = []
    for name in [CONFIG_NAME] if has_code else [CONFIG_NAME, "train.py"]:
        text = render(f"starter/{name}.j2", script=script)
        try:
            with open(folder / name, "x", encoding="utf-8") as file:
                file.write(text)
            written.append(name)
        except FileExistsError:
            continue
        except OSError as error:
            raise LaunchError(
                f"cannot write {folder / name}: {error.strerror}.", "Try another folder."
            ) from None
    return written
