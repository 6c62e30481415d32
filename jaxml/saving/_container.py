"""The file: arrays in safetensors, whose metadata hold a description and a checksum."""

import hashlib
import json
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 2
# Safetensors takes a header of up to 100 MB, in which the description's quotes are escaped.
_LONGEST = 45_000_000

Arrays = dict[str, np.ndarray]


def _checksum(description: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(description.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"\n{name} {array.dtype.name} {list(array.shape)}\n".encode())
        digest.update(array.ravel().view(np.uint8).data)
    return digest.hexdigest()


def write(path: Path, description: Any, arrays: Arrays) -> None:
    """Writes beside the path, and then takes its place in one step."""
    import safetensors.numpy

    text = json.dumps(description, separators=(",", ":"), allow_nan=False)
    if len(text) + 50 * len(arrays) > _LONGEST:
        raise ValueError(
            f"The description of the result is over the limit of {_LONGEST // 10**6} MB. Keep "
            "fewer fits."
        )
    metadata = {"jaxml": str(VERSION), "description": text, "sha256": _checksum(text, arrays)}
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, so jm.save will not replace it.")
    content, path = safetensors.numpy.save(arrays, metadata), path.resolve()
    path.parent.stat()  # So that an error names a missing folder, and not the draft.
    draft = path.with_name(f".{secrets.token_hex(8)}.saving")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[Any, Arrays]:
    """The description and the arrays. Safetensors first checks their sizes against the file's."""
    import safetensors

    path.stat()
    if not path.is_file():
        raise ValueError(f"{path} is not a file.")
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            _require_version(path, metadata.get("jaxml", ""))
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        text = metadata.get("description", "")
        if metadata.get("sha256") != _checksum(text, arrays):
            raise ValueError(f"{path} has been altered: its checksum does not match.")
        return json.loads(text), arrays
    except (
        safetensors.SafetensorError,
        json.JSONDecodeError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise ValueError(f"{path} is damaged, or did not come from jm.save: {error}") from error


def _require_version(path: Path, version: str) -> None:
    if version in map(str, range(1, VERSION + 1)):
        return
    if version.isascii() and version.isdigit() and len(version) < 9 and int(version) > VERSION:
        raise ValueError(
            f"{path} has version {version} of the format, and this jaxml reads up to {VERSION}. "
            "Upgrade jaxml."
        )
    raise ValueError(f"{path} is damaged, or did not come from jm.save: it has no known version.")
