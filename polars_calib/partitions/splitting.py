"""Cuts a data set's files into partitions of about equal size."""

import math
from collections.abc import Mapping
from typing import NamedTuple

PARTITIONS_PER_THREAD = 2  # so that a slow one leaves no other thread idle for long
FEWEST_ROWS = 100_000
MOST_ROWS = 8_000_000
MOST_VALUES = 64_000_000  # rows times columns, which a worker may have to keep
MOST_FILES = 256
LEEWAY = 1.5  # how many times the wanted size a partition of whole files may have


class Piece(NamedTuple):
    """Whole files, or some rows of one."""

    files: list[str]
    offset: int = 0
    length: int | None = None  # None reads to the end, so that rows which were added meanwhile are not lost


def rows_per_partition(*, rows: int, columns: int, threads: int) -> int:
    even_share = rows // (PARTITIONS_PER_THREAD * threads)
    return max(min(even_share, MOST_ROWS, MOST_VALUES // max(columns, 1)), FEWEST_ROWS)


def pieces_of(heights: Mapping[str, int], wanted: int) -> list[Piece]:
    """From each file's number of rows. The pieces keep the rows in order."""
    pieces: list[Piece] = []
    room = -1.0  # in the last piece
    for file, height in heights.items():
        if height > LEEWAY * wanted:
            pieces += _cut(file, height, wanted)
            room = -1
        elif height <= room and len(pieces[-1].files) < MOST_FILES:
            pieces[-1].files.append(file)
            room -= height
        else:
            pieces.append(Piece([file]))
            room = LEEWAY * wanted - height
    return pieces


def _cut(file: str, height: int, wanted: int) -> list[Piece]:
    length = math.ceil(height / round(height / wanted))
    *offsets, last = range(0, height, length)
    return [*(Piece([file], offset, length) for offset in offsets), Piece([file], last)]
