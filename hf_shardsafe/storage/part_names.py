"""The names that `split` and its like give to the parts of an archive: x.tar.aa, x.tar.gz.00, x.tar.part1."""

from __future__ import annotations

import re
from typing import NamedTuple

from hf_shardsafe.storage.shard import Shard, is_http, split_folder

_ARCHIVE = r".+\.(?:tar(?:\.(?:gz|bz2|xz|zstd|zst|lz4))?|tgz|tbz2|tbz|txz|tzst)"
_PART = re.compile(
    rf"(?P<whole>{_ARCHIVE})(?P<separator>[._-]?(?:part[._-]?)?)"
    r"(?P<counter>[0-9]{1,9}|(?-i:[a-z]{2,6}))(?P<total>[._-]?of[._-]?[0-9]{1,9})?",
    re.IGNORECASE,
)
#: Endings that look like a counter, and far more often mean a kind of file.
_EXTENSIONS = frozenset(
    {"gz", "xz", "bz", "lz", "br", "sz", "md", "py", "sh", "db", "ok", "pt", "asc", "age", "aes", "ann"}
)


class PartName(NamedTuple):
    """`x.tar.part01-of-12` is ("x.tar", ".part", "01", "-of-12")."""

    whole: str
    separator: str
    counter: str
    total: str

    def __str__(self) -> str:
        return "".join(self)

    @property
    def is_numbered(self) -> bool:
        return self.counter.isdigit()

    @property
    def is_plausible(self) -> bool:
        """Whether the name alone suggests a part. `x.tar.gz` does not, though it is the one after `x.tar.gy`."""
        if re.fullmatch(_ARCHIVE, str(self), re.IGNORECASE):
            return False
        if self.is_numbered or "part" in self.separator.lower():
            return True
        return self.counter not in _EXTENSIONS and (len(self.counter) == 2 or self.counter.startswith(("a", "za")))

    def following(self) -> list[PartName]:
        """The names that the next part may have, the usual one first."""
        counter = self.counter
        if self.is_numbered:
            counters = [str(int(counter) + 1).zfill(len(counter))]
        else:
            kept = counter.rstrip("z") or "z"
            counters = [(kept[:-1] + chr(ord(kept[-1]) + 1)).ljust(len(counter), "a")]
        # GNU split grows its counter in a way that keeps the names sorted: 89 to 9000, and yz to zaaa.
        if re.fullmatch(r"9*89+|z*yz+", counter):
            counters.append(counters[0] + ("00" if self.is_numbered else "aa"))
        return [self._replace(counter=following) for following in counters]

    def first(self) -> PartName:
        """The lowest name of the series. Numbers may also begin at 1."""
        return self._replace(counter=("0" if self.is_numbered else "a") * len(self.counter))


def parse_part(url: str) -> PartName | None:
    if "::" in url and not is_http(url):  # a chained URL ends in the name of its container
        return None
    match = _PART.fullmatch(split_folder(url)[1])
    return match and PartName(**match.groupdict(default=""))


def is_part(url: str) -> bool:
    """Whether the file is named like a part. Only its bytes tell whether `x.tar.000` is a whole tar instead."""
    name = parse_part(url)
    return name is not None and name.is_plausible


def advice_on_parts(shard: Shard) -> str:
    """A sentence for the end of an error about an archive that lacks its start or its end."""
    first, last = parse_part(shard.files[0].url), parse_part(shard.files[-1].url)
    if shard.parts and first and last:
        starts_at_one = first.is_numbered and int(first.counter) == 1
        missing = f"{first.first()} or {last.following()[0]}" if starts_at_one else last.following()[0]
        return f" It was joined from the parts {first} to {last}: is {missing} missing?"
    if first and first.is_plausible:
        pattern = f"{first.whole}{first.separator}*"
        return f" If it is one part of a split archive, name all the parts in data_files, as in '{pattern}'."
    return (
        " If it is one part of a split archive, join the parts with `cat`, or rename them to x.tar.00, x.tar.01 "
        "and so on, which are read as one."
    )
