"""`shard_model`, which measures a job, races a few plans and shards the model."""

import ilp_planner.adapter  # noqa: F401  (If TorchRec is missing, this says how to install it.)
