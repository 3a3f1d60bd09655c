from tests.storage.stores import store  # noqa: F401 - a fixture
