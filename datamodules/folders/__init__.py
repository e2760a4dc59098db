"""Class-per-folder image trees: finding, indexing, labelling and decoding them."""
