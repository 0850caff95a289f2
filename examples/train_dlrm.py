"""Trains TorchRec's DLRM for a few steps, on NCCL if there are GPUs, or else on gloo.

torchrun --nproc-per-node 2 examples/train_dlrm.py --folder runs/dlrm
"""

import argparse
import os

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.datasets.random import RandomRecDataset
from torchrec.distributed import TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.optimizers import in_backward_optimizer_filter

from ilp_planner import shard_model

ROWS = {"user": 200_000, "item": 50_000, "query": 20_000, "country": 200, "hour": 24}
IDS_PER_SAMPLE = [1, 20, 8, 1, 1]
BATCH_SIZE, DIM, DENSE_FEATURES, EPOCHS = 256, 32, 13, 5


def build_model() -> DLRMTrain:
    tables = [
        EmbeddingBagConfig(rows, DIM, name, feature_names=[name]) for name, rows in ROWS.items()
    ]
    collection = EmbeddingBagCollection(tables, device=torch.device("meta"))
    return DLRMTrain(DLRM(collection, DENSE_FEATURES, [64, DIM], [64, 1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="keeps the plan, the profile and the report")
    parser.add_argument("--seconds", type=float, default=20, help="for calibrating and racing")
    args = parser.parse_args()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    data = RandomRecDataset(
        list(ROWS),
        BATCH_SIZE,
        hash_sizes=list(ROWS.values()),
        ids_per_features=IDS_PER_SAMPLE,
        num_dense=DENSE_FEATURES,
        manual_seed=dist.get_rank(),
        num_batches=4,
    )
    batches = list(data)
    fused = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    sharders = [EmbeddingBagCollectionSharder(fused)]

    model = shard_model(build_model(), batches, sharders, folder=args.folder, seconds=args.seconds)

    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    pipeline = TrainPipelineSparseDist(model, torch.optim.Adam(dense.values()), model.device)
    stream = iter(batches * EPOCHS)
    losses = [pipeline.progress(stream)[0].item() for _ in range(len(batches) * EPOCHS)]
    first, last = losses[0], losses[-len(batches)]
    if dist.get_rank() == 0:
        print(
            f"Loss on the first batch: {first:.4f} at first, {last:.4f} after {EPOCHS - 1} passes"
        )
    dist.destroy_process_group()
    if not last < first:
        raise SystemExit("The loss did not fall.")


if __name__ == "__main__":
    main()
