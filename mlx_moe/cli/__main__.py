import sys

from mlx_moe.cli import main

sys.exit(main())
