"""Building the parts that a config names, filling in what it left out, and trying them before the first step."""
