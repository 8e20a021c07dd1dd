"""The host level for one fit: check the input, run the driver, warn, and build a `Model`."""
