"""`python -m modeling_tattention` is the `tattention` command."""

from modeling_tattention.cli.main import main

raise SystemExit(main())
