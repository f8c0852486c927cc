"""Real vLLM, whose forward pass is a timed wait. Its API server, tokenizer, scheduler and
detokenizer are its own, and so is the way in which its workers poll.

Usage: serve.py serve MODEL [vLLM's arguments]

vLLM shuts down when a worker dies. With RESTART in the environment, it is then started again.
"""

import os
import random
import time
from typing import Any

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum

# The modelled accelerator takes this long for a step, and this much more for each token in it.
STEP_SECONDS = 0.010
TOKEN_SECONDS = 0.000_005
KV_CACHE_BYTES = 1 << 30


class TimedPlatform(Platform):
    """Tells vLLM to use the worker below, and leaves all else as it would be beside a GPU."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "__main__.TimedWorker"

    @classmethod
    def set_device(cls, device: Any) -> None:
        """There is no device to select."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """There is no attention backend to ask."""


# vLLM's other modules read the platform as they are imported.
vllm.platforms.current_platform = TimedPlatform()

from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import (  # noqa: E402
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.entrypoints.cli.main import main  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager  # noqa: E402
from vllm.v1.kv_cache_interface import AttentionSpec  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase  # noqa: E402


class TimedWorker(WorkerBase):
    """Answers each step with random tokens, after the time that an accelerator would take."""

    def init_device(self) -> None:
        size = self.parallel_config.world_size
        with set_current_vllm_config(self.vllm_config):
            init_distributed_environment(
                size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
            )
            ensure_model_parallel_initialized(size, 1)
        self.prompt_lengths: dict[str, int] = {}

    def load_model(self, **_: Any) -> None:
        """There are no weights."""

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        block_size = self.cache_config.block_size
        spec = AttentionSpec(block_size=block_size, num_kv_heads=8, head_size=64, dtype=torch.half)
        return {"layer": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        return KV_CACHE_BYTES

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """The scheduler counts the cache's blocks, and nothing is stored in them."""

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_connector_handshake_metadata(self) -> None:
        """There is no connector."""

    def execute_model(self, step: Any) -> Any:
        for finished in step.finished_req_ids:
            self.prompt_lengths.pop(finished, None)
        cached = step.scheduled_cached_reqs
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens))
        for new in step.scheduled_new_reqs:
            self.prompt_lengths[new.req_id] = len(new.prompt_token_ids)
            computed[new.req_id] = new.num_computed_tokens
        # A request gets no token until the last part of its prompt has been through.
        tokens = [
            [random.randrange(1000, 20000)]
            if computed[request] + count >= self.prompt_lengths[request]
            else []
            for request, count in step.num_scheduled_tokens.items()
        ]
        self.output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled_token_ids=tokens)
        if not tokens:
            return self.output
        time.sleep(STEP_SECONDS + TOKEN_SECONDS * step.total_num_scheduled_tokens)
        return None

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self.output


if __name__ == "__main__":
    # Forking spares each process the imports, which take the emulator minutes.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    # A container's first process also inherits the server's orphans, so it names whom it awaits.
    while "RESTART" in os.environ and (server := os.fork()):
        os.waitpid(server, 0)
    main()
