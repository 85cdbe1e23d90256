"""Which files a source has, and which of them are really its own."""

from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import constants, list_repo_files

from manyheads.files.hub import hub_error
from manyheads.files.source import Source


@dataclass(frozen=True)
class Listing:
    names: list[str]
    outside_links: list[str] = field(default_factory=list)  # these are not among the names
    is_complete: bool = True  # without the Hub, only the files that were downloaded before are known


def list_files(source: Source) -> Listing:
    if source.is_folder:
        return _list_folder(Path(source.location))
    try:
        names = list_repo_files(source.location, revision=source.revision)
    # The Hub's client raises its HTTP library's errors too; anything that is not the Hub's is raised again.
    except Exception as error:
        if not hub_error(error, source.name):
            raise
        cached = source.fetch("config.json") or source.fetch("tokenizer_config.json")
        return Listing(_list_folder(cached.parent).names if cached else [], is_complete=False)
    prefix = f"{source.subfolder}/" if source.subfolder else ""
    return Listing([name.removeprefix(prefix) for name in names if name.startswith(prefix)])


def _list_folder(folder: Path) -> Listing:
    """A link in a stranger's folder must not put one of the user's files into a checkpoint that they may publish."""
    listing = Listing([])
    homes = _homes(folder.resolve())
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        is_own = any(path.resolve().is_relative_to(home) for home in homes)
        (listing.names if is_own else listing.outside_links).append(path.relative_to(folder).as_posix())
    return listing


def _homes(folder: Path) -> list[Path]:
    """Where a folder's own files may lie. The Hub's client keeps downloads in its cache, and links to them."""
    homes = [folder, Path(constants.HF_HUB_CACHE).resolve()]
    for parent in folder.parents:
        repository = parent.parent
        if parent.name == "snapshots" and repository.name.startswith("models--"):
            homes.append(repository / "blobs")
            if (repository.parent / "blobs/.huggingface-shared-blobs").is_file():
                homes.append(repository.parent / "blobs")
    return homes
