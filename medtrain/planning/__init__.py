"""Every automatic choice, and the preprocessing that follows from it."""
