import sys

from cauvis_lit.cli import main

sys.exit(main())
