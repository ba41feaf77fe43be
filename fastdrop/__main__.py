"""`python -m fastdrop`."""

import sys

from fastdrop import selfcheck

sys.exit(selfcheck.main())
