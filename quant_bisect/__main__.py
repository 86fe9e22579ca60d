import sys

from quant_bisect.cli import main

sys.exit(main())
