"""usage: python -m fastdrop                     check the installation
python -m fastdrop SCRIPT [ARGS]       run a script under fastdrop.enable()
python -m fastdrop -m MODULE [ARGS]    run a module under fastdrop.enable()"""

import os
import runpy
import sys

from fastdrop import enable, selfcheck


def _run_script(path: str) -> None:
    # `-m` put the working directory first, where python puts the script's.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[:1] = [] if os.path.isdir(path) else [os.path.dirname(os.path.realpath(path))]
    runpy.run_path(os.path.abspath(path), run_name="__main__")


def main(arguments: list[str]) -> int:
    if not arguments:
        return selfcheck.main()
    first, *rest = arguments
    if first in ("-h", "--help"):
        print(__doc__)
        return 0
    is_module = first == "-m" and bool(rest)
    if not is_module and not os.path.exists(first):
        print(__doc__ if first.startswith("-") else f"fastdrop: there is no file named {first!r}", file=sys.stderr)
        return 2
    enable()
    sys.argv[:] = rest if is_module else arguments
    if is_module:
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        _run_script(first)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
