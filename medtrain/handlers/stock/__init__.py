"""Users' handlers, and what those of MONAI and ignite need to be right on several ranks and across a resume."""
