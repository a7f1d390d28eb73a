"""The samplers' defaults, on posteriors whose answers are known without this library."""
