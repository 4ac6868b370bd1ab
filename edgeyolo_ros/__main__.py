"""Run the command line with `python -m edgeyolo_ros`."""

import sys

from edgeyolo_ros.cli import main

sys.exit(main())
