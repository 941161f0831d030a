"""Reflection padding of a batch that is too large for 32-bit indices."""

import torch
import torch.nn.functional as F

from ppl_devices import DevicePolicy

policy = DevicePolicy("auto")


def pad(images: torch.Tensor) -> torch.Tensor:
    print(f"  a piece of shape {tuple(images.shape)}, {images.numel():,} elements")
    return F.pad(images, (1, 1, 1, 1), mode="reflect")


print("3.4 billion elements, on the meta device, which needs no memory:")
policy.chunked(pad)(torch.empty(4096, 32, 92, 280, device="meta"))

print(f"With a lowered limit, on {policy.device}:")
images = policy.move(torch.randn(10, 3, 8, 8))
padded = policy.chunked(pad, max_elements=1000)(images)
print("Equal to the unsplit call:", torch.equal(padded, F.pad(images, [1] * 4, mode="reflect")))
