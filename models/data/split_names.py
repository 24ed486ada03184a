"""Finding the folders or files of the training, validation and test splits by their names."""

from collections.abc import Iterable
from pathlib import Path

from models.errors import LoadError

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
# The first release knew only these names.
FIRST_SPLIT_NAMES = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}


def find_splits(paths: Iterable[Path], suffix: str = "") -> list[Path | None]:
    """For each split, the one of `paths` that is named for it with `suffix`, in any letter case."""
    paths, found = sorted(paths), list[Path | None]()
    for names in SPLIT_NAMES.values():
        named = [path for path in paths if path.name.lower() in (name + suffix for name in names)]
        if len(named) > 1:
            raise LoadError(f"{named[0]} and {named[1].name} name the same split: remove or rename one")
        found.append(named[0] if named else None)
    return found
