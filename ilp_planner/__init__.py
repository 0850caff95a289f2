"""A sharding planner for TorchRec that proves how close to optimal its plans are.

Names load on first use, so importing this package loads neither torch nor OR-Tools.
"""

import lazy_loader as _lazy_loader

__version__ = "0.2.0"

__getattr__, _, __all__ = _lazy_loader.attach_stub(__name__, __file__)
__all__.remove("ILPPlannerProvider")  # It needs TorchRec 1.9, so `import *` must not load it.


def __dir__() -> list[str]:
    """Leaves that name out too, since `help()` loads every name that is listed here."""
    return [*__all__, "__version__"]
