"""The No-U-Turn sampler, over plain tensors with a leading chain axis. Internal."""
