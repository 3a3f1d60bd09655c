from lightning_shards import Csv, TextLines
from lightning_shards.sources.contract.index_key import IndexKey, index_name


class LaterCsv(Csv):
    """A built-in format as a later release might have it."""

    _index_key = IndexKey("somewhere")

    def __init__(self, paths, header=None):
        super().__init__(paths)
        self.header = header


def test_a_new_option_is_in_the_name_only_when_it_is_set():
    assert LaterCsv("a.csv").scan_options() == Csv("a.csv").scan_options()
    assert LaterCsv("a.csv", header=False).scan_options() == {**Csv("a.csv").scan_options(), "header": False}


def test_a_users_attributes_are_always_in_the_name():
    class Mine(TextLines):
        def __init__(self, paths, width=None):
            super().__init__(paths)
            self.width = width

    options = "[('encoding', 'utf-8'), ('max_record_bytes', 268435456), ('width', None)]"
    assert index_name(Mine("a.txt")) == f"lightning_shards.sources.lines.{Mine.__qualname__} {options}"
