"""`python -m fusewright`."""

from fusewright.cli import main

raise SystemExit(main())
