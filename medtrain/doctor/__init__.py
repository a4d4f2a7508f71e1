"""`medtrain doctor`: a few real steps that show whether a config is safe on the ranks at hand."""
