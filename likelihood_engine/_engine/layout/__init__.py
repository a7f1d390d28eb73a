"""Where the samples go: the mesh, the rows on each device, and the blocks that a step takes."""
