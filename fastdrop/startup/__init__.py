"""Replaces `python -m fastdrop ARGS` by plain `python ARGS`, in an environment whose `sitecustomize` calls `enable`."""

import os
import re
import sys
from typing import NoReturn

_OPTION = re.compile(r"(?:\0-|(\0-\w+?))m\0?fastdrop$")  # "-m fastdrop", which may also be written "-umfastdrop"


def _flags() -> list[str] | None:
    """What stands between `python` and `-m fastdrop`, or None if the command line has no `-m fastdrop` there."""
    line, found = _OPTION.subn(r"\1", "\0".join(sys.orig_argv[: 1 - len(sys.argv)]))
    return line.split("\0")[1:] if found else None


def has_program() -> bool:
    return sys.argv[1:2] not in ([], ["-h"], ["--help"])


def is_being_launched() -> bool:
    """Whether Python is importing fastdrop only to run a program. Until it has found `__main__`, argv[0] is "-m"."""
    return has_program() and sys.argv[0] == "-m" and _flags() is not None


def exec_python() -> NoReturn:
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("fastdrop: -E, -I and -S keep Python from loading it; drop the flag, or call fastdrop.enable()")
    path = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
    # A child whose sys.prefix equals this variable is in the same environment, and gets this copy of fastdrop.
    environment = os.environ | {"PYTHONPATH": path, "FASTDROP_LAUNCHED_FROM": sys.prefix}
    os.execve(sys.executable, [sys.executable, *(_flags() or []), *sys.argv[1:]], environment)
