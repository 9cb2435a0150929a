#!/usr/bin/env python
"""`mm-trainhooks train`, under the name that OpenMMLab's users and scripts expect."""
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))  # a checkout needs no installing

from mm_trainhooks.cli import main

if __name__ == '__main__':
    raise SystemExit(main(['train', *sys.argv[1:]]))
