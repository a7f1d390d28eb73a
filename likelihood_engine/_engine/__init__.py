"""The sharded reduction over samples. It knows sums of weights, not likelihoods."""
