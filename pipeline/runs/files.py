"""A folder on a file system or an object store."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

from kmeans_dask.locations import filesystem, is_url
from kmeans_dask.locations.writing import make_folder, new_file


class Folder:
    def __init__(self, location: str, timeout: float | None = None) -> None:
        """`timeout` limits each wait on an object store, in place of the configured limit."""
        self.location, self.is_local = location, not is_url(location)
        self.fs, self.path = filesystem(location, timeout)
        self.name = self.path.rpartition("/")[2]

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.of(name))

    def of(self, name: str) -> str:
        return f"{self.location}/{name}"

    def names(self) -> list[str]:
        try:
            entries = self.fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in entries)

    def read(self, name: str) -> bytes:
        return bytes(self.fs.cat_file(f"{self.path}/{name}"))

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if it is absent or not JSON."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            return found if isinstance(found := json.loads(self.read(name)), dict) else {}
        return {}

    def write(self, name: str, data: bytes | str) -> None:
        """A reader sees the old content or the new, also after a crash."""
        data = data.encode() if isinstance(data, str) else data
        if not self.is_local:  # One request, within this folder's own time limit.
            self.fs.pipe_file(f"{self.path}/{name}", data)
            return
        make_folder(self.path, parents=True)
        with new_file(f"{self.path}/{name}") as path:
            Path(path).write_bytes(data)

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        self.write(name, to_json(values, indent=1) + "\n")

    def remove(self, name: str) -> None:
        path = f"{self.path}/{name}"
        with contextlib.suppress(FileNotFoundError):
            if self.is_local and (Path(path).is_symlink() or not Path(path).is_dir()):
                Path(path).unlink()
            else:
                self.fs.rm(path, recursive=True)


def to_json(values: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(values), indent=indent)
