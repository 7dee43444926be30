"""Reading tables, and writing models and results."""
