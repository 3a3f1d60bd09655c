from tests.storage.stores import s3_front, s3_server, store  # noqa: F401 - fixtures
