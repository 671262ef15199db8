"""What only Windows can show. These are also the short form of `make windows`, so they use no downloaded model."""

import sys

if sys.platform != "win32":
    collect_ignore_glob = ["test_*.py"]
