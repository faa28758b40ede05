from tests.cli.conftest import corpus, trained  # noqa: F401
