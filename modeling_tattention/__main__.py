"""`python -m modeling_tattention` is the `tattention` command."""

from tattention_cli.main import main

raise SystemExit(main())
