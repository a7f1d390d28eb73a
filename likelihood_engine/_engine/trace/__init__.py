"""The user's model as a graph: traced once, rewritten, and split by what each part depends on."""
