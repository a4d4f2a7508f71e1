"""One self-contained HTML page on runs and cross-validations. `page.py` puts it together."""
