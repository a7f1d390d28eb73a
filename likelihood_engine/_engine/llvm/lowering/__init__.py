"""From the graph of one sample's work to instructions on a tile of samples."""
