"""The private parts of torch that tracekern uses. They are imported here and nowhere else."""

# ruff: noqa: F401
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
