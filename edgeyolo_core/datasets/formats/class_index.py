"""Assigns class ids to the names of a format whose labels contain the names themselves."""

from __future__ import annotations

import shlex
from typing import Dict

from edgeyolo_core.datasets.class_map import fold_class_name
from edgeyolo_core.datasets.formats.raw_annotations import RawAnnotations
from edgeyolo_core.model_file.class_name_files import check_class_count, validate_class_name


class ClassIndex(Dict[str, int]):
    """Maps a name as a label file spells it to a class id, in order of first occurrence.

    Indexing with an invalid name, or with one class too many, raises `UserError`.

    Attributes:
        source: The file that is being read, for error messages.
    """

    def __init__(self) -> None:
        super().__init__()
        self.source = ""
        self._ids_by_name: dict[str, int] = {}

    def declare_class(self, text: str) -> int:
        """Return the id of the class that is spelled `text`, which is added if it is new."""
        name = validate_class_name(text, self.source)
        self[text] = self._ids_by_name.setdefault(name, len(self._ids_by_name))
        check_class_count(len(self._ids_by_name), self.source)
        return self[text]

    __missing__ = declare_class

    def store_classes(self, annotations: RawAnnotations, sort: bool) -> None:
        """Set the classes of `annotations`, and warn about names that may be spellings of one class.

        With `sort`, their order is alphabetical, and so independent of files.
        """
        annotations.classes = tuple(sorted(self._ids_by_name) if sort else self._ids_by_name)
        annotations.category_ids = tuple(range(1, len(annotations.classes) + 1))
        final_ids = {name: class_id for class_id, name in enumerate(annotations.classes)}
        annotations.class_id_mapping = [final_ids[name] for name in self._ids_by_name]
        first_names: dict[str, str] = {}
        for name in annotations.classes:
            if (first_name := first_names.setdefault(fold_class_name(name), name)) != name:
                annotations.problems.warnings.append(
                    f"{first_name!r} and {name!r} are separate classes in the label files. If they mean the same, "
                    f"merge them with --class-map {shlex.quote(f'{first_name}={name}')}."
                )
