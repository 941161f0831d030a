"""Whether torch's operations run as they are written, or something records or redirects them."""

from torch import Tensor
from torch.overrides import has_torch_function

from ppl_devices.core import torch_private


def is_being_transformed() -> bool:
    """Whether a tracer, `vmap` or forward-mode AD is active, and so must see every copy."""
    return (
        torch_private.jit_tracing_state() is not None
        or torch_private.maybe_current_level() is not None
        or torch_private.forward_ad_is_on()
        or any(mode.is_infra_mode() or _is_ours(mode) for mode in torch_private.dispatch_modes())
    )


def is_being_placed(tensor: Tensor) -> bool:
    """Whether a wrap or an audit would take over an operation on `tensor`."""
    return has_torch_function((tensor,)) and any(
        _is_ours(mode) and not isinstance(mode, torch_private.DeviceContext)
        for mode in torch_private.function_modes()
    )


def _is_ours(mode: object) -> bool:
    """A user's mode, which counts or profiles, must not change what happens."""
    return type(mode).__module__.startswith("ppl_devices.")
