"""Where a hybrid model's state is cached, so that a chat's next turn can go on from there.

A state serves only the very position at which it was saved. vLLM chooses the ends of blocks of
hundreds of tokens, or the prompt's last token, which many templates rewrite in the next turn.
"""

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request

OPENING_TOKENS = 16  # More than a template takes to open the model's turn.
FEWEST_TOKENS = 32  # Reading fewer again costs no more than the step that saves a state.


def match_prefixes_by_token(config: VllmConfig) -> None:
    """Unless vLLM would refuse that, or others read the hashes."""
    model, cache = config.model_config, config.cache_config
    if not (model.is_hybrid and cache.enable_prefix_caching) or cache.prefix_match_unit:
        return
    kinds = getattr(model.hf_text_config, "layer_types", None)
    has_windows = "sliding_attention" in kinds if kinds else model.get_sliding_window()
    if not (has_windows or model.is_mm_prefix_lm or config.kv_events_config):
        cache.prefix_match_unit, cache.enable_mamba_shared_prefix_checkpoint = 1, True


def turn_start(request: Request) -> int:
    return request.num_prompt_tokens - OPENING_TOKENS


def ask_for_state(request: Request, done: int, block_size: int) -> None:
    """vLLM saves one where requests part ways, as this one's next turn may."""
    last_block_end = request.num_prompt_tokens // block_size * block_size
    if 0 <= turn_start(request) - last_block_end < FEWEST_TOKENS:
        return  # vLLM saves one there anyway.
    if request.shared_prefix_boundary <= done <= turn_start(request) - FEWEST_TOKENS:
        request.shared_prefix_boundary = turn_start(request)


def keep_last_state(manager: KVCacheManager, request: Request) -> None:
    """For a finished request. Its blocks are about to be freed, so nothing need be copied."""
    end = request.num_computed_tokens
    # The state may have taken in drafts that came after the answer's end.
    is_known = not request.num_in_flight_tokens and end <= len(request.block_hashes)
    for group, blocks in enumerate(manager.get_blocks(request.request_id).blocks):
        kind = manager.coordinator.single_type_managers[group]
        positions = [end] if is_known else []  # A later one drops a block's earlier ones.
        if (
            not isinstance(kind, MambaManager)
            and turn_start(request) <= end - request.num_in_flight_tokens
        ):
            positions.append(turn_start(request))
        for position in positions:
            if 0 <= (index := (position - 1) // kind.block_size) < len(blocks):
                manager.block_pool.cache_partial_block(
                    request, blocks[index], position, group, kind.block_size
                )
