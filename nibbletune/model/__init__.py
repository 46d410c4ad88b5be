"""The quantized base, its adapter, and the fast path through them."""
