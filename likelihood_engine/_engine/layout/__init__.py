"""Where the samples go: the mesh, the strips on each device, and the blocks that a step takes."""
