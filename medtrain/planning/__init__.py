"""Every automatic choice, and the plan that stores them."""
