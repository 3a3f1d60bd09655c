"""Which of a batch's arrays and buffers belong to which column."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from .messages import FlatTable

Form = Literal["null", "bits", "fixed", "bytes", "views", "list", "fixed list", "struct", "dictionary", "unsupported"]


class BufferLayout(NamedTuple):
    """Of a column, or of an array inside one."""

    type: Any
    """That of its storage, if it has an extension type."""
    extension: Any
    form: Form
    width: int
    """The bytes that it takes for each value, children and strings aside. At least 1, so that none is free."""
    node: int
    buffer: int
    """The number of its first buffer, less the buffers of strings that the views before it have."""
    views_before: int
    children: tuple["BufferLayout", ...]
    dictionary: "tuple[int, BufferLayout] | None"
    """Its id, and the layout of its values in their own batches."""

    def arrays(self) -> Iterator["BufferLayout"]:
        """Itself and all that lie inside it."""
        yield self
        for child in self.children:
            yield from child.arrays()


class Numbering:
    """Goes through the fields of a schema in the order of their arrays and buffers."""

    def __init__(self) -> None:
        self.nodes = self.buffers = self.views = 0

    def layout(self, kind: Any, field: FlatTable) -> BufferLayout:
        """`field` is needed for the ids of dictionaries, which pyarrow does not show."""
        extension = kind if isinstance(kind, pa.BaseExtensionType) else None
        while isinstance(kind, pa.BaseExtensionType):
            kind = kind.storage_type
        form, width, buffers = _form_of(kind)
        place = self.nodes, self.buffers, self.views
        self.nodes += 1
        self.buffers += buffers
        self.views += form == "views"
        if form == "dictionary":
            values = Numbering().layout(kind.value_type, field)
            return BufferLayout(kind, extension, form, width, *place, (), (field.table(4).number(0, "<q"), values))
        inner = zip(range(kind.num_fields), field.tables(5), strict=False)
        children = tuple(self.layout(kind.field(number).type, child) for number, child in inner)
        return BufferLayout(kind, extension, form, width, *place, children, None)


def is_plain(layout: BufferLayout) -> bool:
    """Whether each value of a column has bytes of its own in its batch. Maps aside: a bad one aborts pyarrow."""
    forms = "bits", "fixed", "bytes", "list", "fixed list", "struct"
    return all(array.form in forms and not pa.types.is_map(array.type) for array in layout.arrays())


def unsupported_type(layout: BufferLayout) -> Any:
    """The first type in a column that cannot be read, or None."""
    for array in layout.arrays():
        if array.form == "unsupported":
            return array.type
        if array.dictionary and (found := unsupported_type(array.dictionary[1])) is not None:
            return found
    return None


def _form_of(kind: Any) -> tuple[Form, int, int]:
    """With its width, and its number of buffers."""
    types = pa.types
    if types.is_null(kind):
        return "null", 1, 0
    if types.is_boolean(kind):
        return "bits", 1, 2
    if types.is_dictionary(kind):
        return "dictionary", kind.index_type.byte_width, 2
    if types.is_string(kind) or types.is_binary(kind):
        return "bytes", 4, 3
    if types.is_large_string(kind) or types.is_large_binary(kind):
        return "bytes", 8, 3
    if types.is_string_view(kind) or types.is_binary_view(kind):
        return "views", 16, 2
    if types.is_list(kind) or types.is_map(kind) or types.is_large_list(kind):
        return "list", 8 if types.is_large_list(kind) else 4, 2
    if types.is_fixed_size_list(kind):
        return "fixed list", 1, 1
    if types.is_struct(kind):
        return "struct", 1, 1
    if types.is_union(kind) or types.is_run_end_encoded(kind):
        # In memory they have a place for a bitmap of nulls, and in a file they have none.
        return "unsupported", 1, kind.num_buffers - 1
    if kind.num_fields or not kind.bit_width:
        return "unsupported", 1, kind.num_buffers
    return "fixed", kind.bit_width // 8, 2
