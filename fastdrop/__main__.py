"""usage: python -m fastdrop                     check the installation
python -m fastdrop SCRIPT [ARGS]       run a script, and the Python processes that it starts, under fastdrop.enable()
python -m fastdrop -m MODULE [ARGS]    the same for a module"""

import sys

from fastdrop import selfcheck, startup

if __name__ == "__main__":
    if startup.has_program():  # under a tool such as cProfile; otherwise the package's import has done this
        startup.exec_python()
    elif sys.argv[1:]:
        print(__doc__)
    else:
        sys.exit(selfcheck.main())
