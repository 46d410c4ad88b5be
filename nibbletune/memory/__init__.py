"""Fitting a job into memory: the estimate, the plan, and the recomputing and offloading that a plan asks for."""
