"""Byte counts as people write and read them."""

from __future__ import annotations

import math
import re
from decimal import Decimal

import numpy

from outgrow.errors import InputError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?)(b?)|b|bytes)?", re.ASCII)


def parse_size(size: object, name: str = "size") -> int:
    """Bytes from a number or a text. `4GiB` and `4g` count in powers of 1024, `4 GB` in powers of 1000."""
    if isinstance(size, int | float | numpy.integer) and not isinstance(size, bool) and 0 <= float(size) < math.inf:
        return int(size)
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip().lower())):
        number, prefix, binary, byte = match.groups()
        base = 1000 if byte and not binary else 1024
        return int(Decimal(number) * base ** (" kmgt".index(prefix or " ")))
    raise InputError(f"{name}={size!r} is not a size. Give a number of bytes, or a text such as '4GiB' or '500 MB'.")


def format_size(nbytes: float) -> str:
    """Rounds up, so that a need which is quoted and then passed as a budget is met."""
    for unit, name in ((GIB << 10, "TiB"), (GIB, "GiB")):
        if nbytes >= unit:
            return f"{math.ceil(nbytes * 100 / unit) / 100:g}{name}"
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if nbytes >= unit:
            return f"{math.ceil(nbytes / unit)}{name}"
    return f"{math.ceil(nbytes)}B"
