"""A job as typed data, which a command checks before it imports TorchRec."""
