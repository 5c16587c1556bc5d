"""Decoding any number of prompts in a bounded cache, on the weights that are being trained."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from nemo_rl import budgets
from nemo_rl.errors import UserError
from nemo_rl.mcore.cache import token_bytes
from nemo_rl.mcore.graphs import Recorder
from nemo_rl.mcore.lane import Lane, Row
from nemo_rl.mcore.model import Stage
from nemo_rl.mcore.packing import by_prompt
from nemo_rl.mcore.sampling import stream_keys
from nemo_rl.policy import Reply, Sampling, Steer


class Sampler:
    def __init__(self, stage: Stage, max_tokens: int) -> None:
        self._stage, self._topology, self._max_tokens = stage, stage.topology, max_tokens
        alone = self._topology.tensor.size == self._topology.pipeline.size == 1
        self._recorder = Recorder() if alone and self._topology.device.type == "cuda" else None

    @torch.no_grad()
    def generate(self, prompts: Sequence[np.ndarray], sampling: Sampling, steer: Steer | None) -> list[Reply]:
        if not prompts:
            return []
        topology, context = self._topology, self._stage.architecture.context
        length = max(map(len, prompts)) + sampling.max_new_tokens
        if length > context:
            raise UserError(
                f"a prompt of {length - sampling.max_new_tokens} tokens and generation.max_new_tokens="
                f"{sampling.max_new_tokens} do not fit in the model's {context} positions"
            )
        capacity = self._capacity(sampling, length)
        streams = stream_keys(sampling.key, len(prompts)).tolist()
        alike = by_prompt(prompts)
        rows = {index: Row(prompts[index], streams[index], group[0]) for group in alike for index in group}
        # A group is cut only where that gives work to a replica or a lane that would have none.
        fair = -(-len(rows) // (topology.data.size * topology.pipeline.size))
        groups = [piece for group in alike for piece in _cut(group, fair)]
        groups.sort(key=lambda group: -len(prompts[group[0]]))
        mine = groups[topology.data.rank :: topology.data.size]
        for wave in _waves([[rows[index] for index in group] for group in mine], capacity, sampling.max_new_tokens):
            self._decode(wave, capacity, sampling, steer)
        done = {index: rows[index].reply for group in mine for index in group} if topology.speaks else {}
        replies = {index: reply for share in topology.gather(done) for index, reply in share.items()}
        return [replies[index] for index in range(len(rows))]

    def _capacity(self, sampling: Sampling, length: int) -> int:
        """Tokens that the cache may hold: by default what fits in half of the device's free memory."""
        if sampling.max_cache_tokens:
            if sampling.max_cache_tokens < length:
                raise UserError(
                    f"generation.max_cache_tokens={sampling.max_cache_tokens} cannot hold one prompt and its "
                    f"reply. Raise it to {length} or more."
                )
            return sampling.max_cache_tokens
        device, room = self._topology.device, budgets.HOST_CACHE_BYTES
        if device.type == "cuda":
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            room = (torch.cuda.mem_get_info(device)[0] + idle) // 2
        return max(length, min(self._topology.gather(room // token_bytes(self._stage))))

    def _decode(self, groups: list[list[Row]], capacity: int, sampling: Sampling, steer: Steer | None) -> None:
        length = len(groups[0][0].prompt) + sampling.max_new_tokens
        count = min(self._topology.pipeline.size, len(groups), capacity // length)
        wanted = min(sum(map(len, groups)), sum(map(len, groups)) // count + max(map(len, groups)) - 1)
        slots = min(wanted, capacity // length // count, budgets.MAX_SLOTS)
        lanes = [Lane(self._stage, slots, length, sampling, steer, self._recorder) for _ in range(count)]
        waiting = deque(piece for group in groups for piece in _cut(group, slots))
        while waiting or any(lane.rows for lane in lanes):
            for lane in lanes:
                lane.settle()
                if admitted := self._take(waiting, lane):
                    lane.admit(admitted)
                elif lane.rows:
                    lane.advance()

    def _take(self, waiting: deque[list[Row]], lane: Lane) -> list[list[Row]]:
        """The next groups that fit, once enough slots are free to be worth a pass of their own."""
        free = lane.slots - len(lane.rows)
        if free < min(lane.slots // 8, len(waiting)):
            return []
        taken: list[list[Row]] = []
        tokens = 0
        while waiting and len(waiting[0]) <= free:
            tokens += len(waiting[0][0].prompt)
            if taken and tokens > self._max_tokens:
                break
            free -= len(waiting[0])
            taken.append(waiting.popleft())
        return taken


def _waves(groups: list[list[Row]], capacity: int, reply: int) -> list[list[list[Row]]]:
    """Slots are as long as the longest row. Where they are scarce, rows under half that length get their own."""
    waves: list[list[list[Row]]] = []
    slot, scarce, left = 0, False, sum(map(len, groups))
    for group in groups:  # longest first
        length = len(group[0].prompt) + reply
        if not waves or (scarce and 2 * length < slot):
            waves.append([])
            slot, scarce = length, left * length > capacity
        waves[-1].append(group)
        left -= len(group)
    return waves


def _cut(items: list, size: int) -> list[list]:
    return [items[start : start + size] for start in range(0, len(items), size)]
