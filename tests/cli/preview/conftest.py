from tests.monitor.conftest import corpus, store  # noqa: F401
