"""The scheduler's side of a window: free the blocks that have left it, but never a request's first."""

from math import ceil
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager


class FirstBlockAndWindow(SlidingWindowManager):
    def __init__(self, kv_cache_group: Any, **options: Any) -> None:
        super().__init__(kv_cache_group, **options)
        self.num_retained_tokens = SlidingWindowManager.sliding_window_reach(self.manager_config)

    @classmethod
    def sliding_window_reach(cls, config: Any) -> int:
        """No limit. Told of one, the worker would blank the block table before the window, with the first block."""
        return 0

    @classmethod
    def max_admission_blocks(
        cls, config: Any, block_size: int, max_in_flight_tokens: int, max_model_len: int
    ) -> int:
        of_window = super().max_admission_blocks(config, block_size, max_in_flight_tokens, max_model_len)
        return min(1 + of_window, ceil(max_model_len / block_size))

    def _remove_blocks_in_range(self, request_id: str, first_block: int, last_block: int) -> None:
        super()._remove_blocks_in_range(request_id, max(first_block, 1), last_block)

    # The rest is for prefix caching, where a hit needs the first block as well as the window.

    @classmethod
    def reachable_block_mask(cls, start_block: int, *rest: Any, **options: Any) -> list[bool] | None:
        worth_caching = super().reachable_block_mask(start_block, *rest, **options)
        if worth_caching and start_block == 0:
            worth_caching[0] = True
        return worth_caching

    @classmethod
    def find_longest_cache_hit(
        cls,
        block_hashes: Any,
        max_length: int,
        kv_cache_group_ids: list[int],
        block_pool: Any,
        *rest: Any,
        **options: Any,
    ) -> tuple[tuple[list[Any], ...], int]:
        hits, length = super().find_longest_cache_hit(
            block_hashes, max_length, kv_cache_group_ids, block_pool, *rest, **options
        )
        first_blocks = length and block_pool.get_cached_block(block_hashes[0], kv_cache_group_ids)
        if not first_blocks:
            return tuple([] for _ in hits), 0
        for hit, first_block in zip(hits, first_blocks, strict=True):
            hit[0] = first_block
        return hits, length

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Any,
        total_computed_tokens: int,
        *rest: Any,
        **options: Any,
    ) -> int:
        count = super().get_num_blocks_to_allocate(
            request_id, num_tokens, new_computed_blocks, total_computed_tokens, *rest, **options
        )
        return count + self._get_num_evictable_blocks(
            self._skipped(new_computed_blocks, total_computed_tokens)
        )

    def add_local_computed_blocks(
        self,
        request_id: str,
        new_computed_blocks: Any,
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        super().add_local_computed_blocks(
            request_id, new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens
        )
        for first_block in self._skipped(new_computed_blocks, num_local_computed_tokens):
            self.block_pool.touch([first_block])
            self.req_to_blocks[request_id][0] = first_block

    def _skipped(self, hit: Any, computed_tokens: int) -> Any:
        """A hit's first block, if the base class passes over it for lying before the window."""
        return hit[:1] if self.get_num_skipped_tokens(computed_tokens) >= self.block_size else []
