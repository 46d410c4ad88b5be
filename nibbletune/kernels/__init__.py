"""The fast path: packed attention, a tiled loss and fused layers, in place of transformers' and PEFT's own."""
