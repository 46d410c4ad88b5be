"""The fast path: parts that each replace a piece of the stock forward pass, and the self-check that admits them."""
