import sys

from llm_rl.cli import main

sys.exit(main())
