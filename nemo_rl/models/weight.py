"""Where the elements of one parameter lie in named, whole tensors.

Import, checkpoints and export all go through `Weight.slices`, so no layout is ever stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor


class TensorSlice(NamedTuple):
    """A view of local memory, and the place that it has in the whole tensor `name`."""

    name: str
    offset: tuple[int, ...]
    view: Tensor

    @property
    def region(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.view.shape, strict=True))


def vocabulary_shard_size(vocabulary: int, ranks: int) -> int:
    """Rows on each rank: a multiple of 8, which GPU matrix kernels need for their full speed."""
    return -(-vocabulary // (8 * ranks)) * 8


@dataclass(frozen=True)
class Weight:
    """A matrix [rows, columns], or a vector, whose rows are stacked from `parts`.

    A part is a stored tensor's name and a row count. A repeated name continues in that tensor.
    With `split` 0 each tensor-parallel rank holds a shard of the rows of every part, and with 1 a
    shard of the columns.
    """

    parts: tuple[tuple[str, int], ...]
    columns: int | None = None
    split: int | None = None
    transposed: bool = False  # stored as [columns, rows]
    padded: bool = False  # the rows are a vocabulary
    by_expert: bool = False  # the parts are those of one expert after another
    constant: bool = False  # it is never trained, and always fp32

    def of_experts(self, rank: int, ranks: int) -> "Weight":
        """What one of the expert-parallel ranks has of it."""
        size = len(self.parts) // ranks
        return replace(self, parts=self.parts[rank * size : (rank + 1) * size]) if self.by_expert else self

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The stored tensors."""
        rows: dict[str, int] = {}
        for name, count in self.parts:
            rows[name] = rows.get(name, 0) + count
        if self.columns is None:
            return {name: (count,) for name, count in rows.items()}
        order = -1 if self.transposed else 1
        return {name: (count, self.columns)[::order] for name, count in rows.items()}

    def local_shape(self, ranks: int) -> tuple[int, ...]:
        rows = sum(self._rows(count, ranks) for _, count in self.parts)
        return (rows,) if self.columns is None else (rows, self.columns // (ranks if self.split == 1 else 1))

    def _rows(self, count: int, ranks: int) -> int:
        if self.split != 0:
            return count
        return vocabulary_shard_size(count, ranks) if self.padded else count // ranks

    def slices(self, flat: Tensor, first: int, rank: int, ranks: int) -> Iterator[TensorSlice]:
        """Cut `flat`, the elements of a rank's shard from number `first` on, into slices. Padding is in none."""
        width = 1 if self.columns is None else self.local_shape(ranks)[1]
        for row, column, block in _rectangles(flat, first, width):
            local, before = 0, dict.fromkeys(self.shapes(), 0)
            for name, count in self.parts:
                shard_rows = self._rows(count, ranks)
                start = rank * shard_rows if self.split == 0 else 0
                low, high = max(row, local), min(row + len(block), local + min(shard_rows, count - start))
                if low < high:
                    view = block[low - row : high - row]
                    top = before[name] + start + low - local
                    left = column + (rank * width if self.split == 1 else 0)
                    if self.columns is None:
                        yield TensorSlice(name, (top,), view[:, 0])
                    else:
                        yield (
                            TensorSlice(name, (left, top), view.T)
                            if self.transposed
                            else TensorSlice(name, (top, left), view)
                        )
                local += shard_rows
                before[name] += count


def _rectangles(flat: Tensor, first: int, width: int) -> Iterator[tuple[int, int, Tensor]]:
    """A run of a row-major matrix as the end of a row, whole rows, and the start of a row."""
    done = 0
    while done < len(flat):
        row, column = divmod(first + done, width)
        left = len(flat) - done
        rows, columns = (1, min(width - column, left)) if column or left < width else (left // width, width)
        yield row, column, flat[done : done + rows * columns].view(rows, columns)
        done += rows * columns
