"""One module per file format. `base` says what a format provides, and `registry` picks the one for a path."""
