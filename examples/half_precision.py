"""Least squares on a tall float16 matrix of deficient rank, in 4 MiB of working memory."""

import torch

from ppl_devices import DevicePolicy

policy = DevicePolicy("auto", memory_limit=4 * 2**20)
torch.manual_seed(0)

# An intercept beside a dummy for every group: one column too many. All of it stays on the host.
group = torch.randint(3, (200_000,))
design = torch.cat([torch.ones(len(group), 1), torch.eye(3)[group]], dim=1).half()
response = (torch.tensor([1.0, 2.0, 5.0])[group] + 0.1 * torch.randn(len(group))).half()
response.requires_grad_()

with torch.autocast("cpu"):
    coefficients = policy.lstsq(design, response)
    coefficients[0].backward()

print(f"On {policy.device}, in {coefficients.dtype}")
print("Solution of least norm:", [round(each, 1) for each in coefficients.tolist()])
print("Gradient is finite:", bool(response.grad.isfinite().all()))
