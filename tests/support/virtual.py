"""Builds TorchRec's kernels for virtual tables without CUDA. They hold memory, and cannot run."""

from contextlib import ExitStack, suppress
from unittest.mock import MagicMock, patch

import torch
from torchrec.distributed import batched_embedding_kernel
from torchrec.modules import embedding_configs

from tests.support.models import bag, sequence


def virtual(name, dim=16, buckets=8, rows=2**40, pooled=True):
    config = (bag if pooled else sequence)(name, rows, dim)
    config.use_virtual_table, config.total_num_buckets = True, buckets
    config.virtual_table_eviction_policy = embedding_configs.NoEvictionPolicy()
    return config


class _Built(Exception):
    pass


def kernel_of(config, rank, ranks):
    """Returns the HBM and the host memory that FBGEMM's kernel allocates, and its buckets."""
    unified, made = [], []

    def in_host_memory(like, shape, **_):
        unified.append(torch.empty(tuple(shape), dtype=like.dtype, device="meta"))
        return unified[-1]

    real = batched_embedding_kernel.SSDTableBatchedEmbeddingBags.__init__

    def build(self, *arguments, **named):
        real(self, *arguments, **named)
        made.append(self)
        raise _Built

    build.__wrapped__ = real  # TorchRec reads its signature.
    with ExitStack() as stack:
        for target, stand_in in {
            "torch.cuda.current_device": lambda: torch.device("meta"),
            "torch.cuda.Stream": MagicMock(**{"priority_range.return_value": (0, -1)}),
            "torch.cuda.Event": MagicMock(),
            "torch.classes": MagicMock(),
            "torch.Tensor.cpu": lambda tensor: tensor,
            "torch.distributed.get_rank": lambda group=None: rank,
            "torch.distributed.get_world_size": lambda group=None: ranks,
            "torch.ops.fbgemm.new_unified_tensor": in_host_memory,
            "torch.ops.fbgemm.get_infos_metadata": lambda *_: (26, 0),
            "fbgemm_gpu.tbe.ssd.training.SSDTableBatchedEmbeddingBags.__init__": build,
        }.items():
            stack.enter_context(patch(target, stand_in, create=True))
        kind = batched_embedding_kernel.ZeroCollisionKeyValueEmbedding
        if config.pooling.name != "NONE":
            kind = batched_embedding_kernel.ZeroCollisionKeyValueEmbeddingBag
        stack.enter_context(suppress(_Built))
        kind(config, None, torch.device("meta"))
    (kernel,) = made
    in_host = sum(one.nbytes for one in unified)
    everything = sum(one.nbytes for one in kernel.buffers() if one.is_meta)
    return everything - in_host, in_host, kernel.kv_zch_params
