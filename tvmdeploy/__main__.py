import sys

from tvmdeploy.cli.main import main

sys.exit(main())
