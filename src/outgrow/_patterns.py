"""Name patterns, as `keep_fp32` takes them."""

from fnmatch import fnmatchcase


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style `pattern` covers a run of whole parts of a dotted name: `norm` covers `a.norm.weight`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
