"""The base, its weight formats and its adapter, and the policy that objectives and evaluation ask."""
