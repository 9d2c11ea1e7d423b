"""How this copy of the project was installed: its version, its entry points, and how to add an extra.

A source tree need not be installed at all. Its `pyproject.toml` then says what the metadata would.
"""

import json
import os
import re
import shlex
import sys
import tomllib
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

DISTRIBUTION = "unified-trainer"
_TREE = Path(__file__).resolve().parents[3]
"""The root of the source tree, if this file lies in one."""


@cache
def _source_project() -> dict[str, Any] | None:
    """Return the `project` table of the source tree that is running, or None for an installed copy."""
    if Path(__file__).resolve().parents[2].name != "shared" or not (_TREE / "pyproject.toml").is_file():
        return None
    project = tomllib.loads((_TREE / "pyproject.toml").read_text(encoding="utf-8")).get("project", {})
    return project if project.get("name") == DISTRIBUTION else None


def version() -> str:
    project = _source_project()
    return project["version"] if project else metadata.version(DISTRIBUTION)


@cache
def entry_points(group: str) -> dict[str, metadata.EntryPoint]:
    """Return a group's entry points by name. They are cached, since finding them reads every distribution."""
    points = {point.name: point for point in metadata.entry_points(group=group)}
    if project := _source_project():
        declared = project["entry-points"][group]
        points |= {name: metadata.EntryPoint(name, value, group) for name, value in declared.items()}
    return dict(sorted(points.items()))


def pip_command(verb: str, *arguments: str) -> str:
    """Return a command of pip for the running interpreter, to paste. uv's environments have no pip."""
    if PathFinder.find_spec("pip"):  # After the usual search for pip, importing setuptools can fail.
        words = [sys.executable, "-m", "pip", verb, *arguments]
    else:
        words = ["uv", "pip", verb, "--python", sys.executable, *arguments]
    if os.name == "nt":  # Its shells do not agree on single quotes.
        return " ".join(word if re.fullmatch(r"[\w.:\\-]+", word) else f'"{word}"' for word in words)
    return shlex.join(words)


def requirements_for(extras: str) -> list[str]:
    """Return pip's arguments that add extras, such as `torch,jax`, and keep the version that is running.

    The distribution is on no index, where its bare name could be anyone's.
    """
    if _source_project():
        return ["-e", f"{_TREE}[{extras}]"]
    installed = metadata.distribution(DISTRIBUTION)
    if url := _origin(json.loads(installed.read_text("direct_url.json") or "{}")):
        return [f"{DISTRIBUTION}[{extras}] @ {url}"]
    # Without a source to install from, name the packages that the extras would bring.
    is_wanted = re.compile(rf"(;| and) extra == ['\"]({extras.replace(',', '|')})['\"]$")
    lines = (is_wanted.sub("", line) for line in installed.requires or () if is_wanted.search(line))
    return list(dict.fromkeys(lines))


def _origin(record: dict[str, Any]) -> str | None:
    """Return the URL in a `direct_url.json`, without credentials, or None if it cannot serve again."""
    from urllib.request import url2pathname  # It is slow to import.

    url = urlsplit(record.get("url", ""))
    if not url.scheme or url.query:  # A query may be a signature, without which the URL is of no use.
        return None
    if url.scheme == "file" and not Path(url2pathname(url.path)).exists():
        return None
    user, _, host = url.netloc.rpartition("@")
    if url.scheme == "ssh" and user:  # This name is an account's. Over HTTP it may be a token.
        host = f"{user.partition(':')[0]}@{host}"
    origin = f"{url.scheme}://{host}{url.path}"
    if vcs := record.get("vcs_info"):
        origin = f"{vcs['vcs']}+{origin}@{vcs['commit_id']}"
    return origin + (f"#subdirectory={folder}" if (folder := record.get("subdirectory")) else "")
