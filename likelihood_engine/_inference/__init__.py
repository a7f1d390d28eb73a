"""From a posterior to draws: the run loop, each sampler, the evidence and the result."""
