import sys

from undodb.cli import main

sys.exit(main())
