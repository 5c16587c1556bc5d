"""Which blocks of the KV cache are free, and which rows hold the others."""

from collections import Counter

import numpy as np

from nemo_rl.models.budgets import BLOCK_TOKENS

SPARE_BLOCK = 0  # which no row holds. The idle rows of a CUDA graph write there.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """Prompts that start alike hold the same blocks, as far as those are full of the prompt. No one writes them again.

    A pool serves one version of the weights, so no prefix outlives the weights that made it.
    """

    def __init__(self, blocks: int) -> None:
        self._free = list(range(SPARE_BLOCK + blocks, SPARE_BLOCK, -1))
        self._holders: Counter[int] = Counter()  # of each block of a prompt
        self._by_content: dict[tuple[int, bytes], int] = {}  # by the block before it, and its own tokens
        self._content: dict[int, tuple[int, bytes]] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def shared_prefix(self, prompt: np.ndarray) -> list[int]:
        """The blocks that already hold the start of a prompt."""
        found = [SPARE_BLOCK]
        for start in range(0, len(prompt) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            if (block := self._by_content.get((found[-1], prompt[start : start + BLOCK_TOKENS].tobytes()))) is None:
                break
            found.append(block)
        return found[1:]

    def allocate(self, prompt: np.ndarray, shared: list[int], count: int) -> list[int]:
        """`count` blocks for a row, which begin with its `shared_prefix`. The row must write the others."""
        blocks, full = shared + self.take(count - len(shared)), len(prompt) // BLOCK_TOKENS
        for number in range(len(shared), full):
            tokens = prompt[number * BLOCK_TOKENS : (number + 1) * BLOCK_TOKENS]
            content = self._content[blocks[number]] = blocks[number - 1] if number else SPARE_BLOCK, tokens.tobytes()
            self._by_content[content] = blocks[number]
        self._holders.update(blocks[:full])
        return blocks

    def take(self, count: int) -> list[int]:
        """Blocks for one row alone."""
        return [self._free.pop() for _ in range(count)]

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            if block in self._content:
                self._holders[block] -= 1
                if self._holders[block]:
                    continue
                del self._holders[block], self._by_content[self._content.pop(block)]
            self._free.append(block)
