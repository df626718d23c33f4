import sys

from tvm_ext.cli.main import main

sys.exit(main())
