"""A training job: preparing it, its hold on the run folder, the loop, and sweeps."""
