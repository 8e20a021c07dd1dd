"""One fit: check the input, hand it to its engine, warn, and build a `Model`."""
