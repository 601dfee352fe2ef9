"""Looking at what `write` and `pack` have made."""

import tarfile

import hf_shardsafe


def members(folder):
    found = {}
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as archive:
            found |= {member.name: archive.extractfile(member).read() for member in archive}
    return found


def loaded(folder, **options):
    return hf_shardsafe.load_dataset(str(folder), split="train", streaming=True, **options)
