"""What a model file holds. Only `schema` knows the estimators' attributes."""
