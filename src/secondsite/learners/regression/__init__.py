"""A ridge logistic regression with splines, fitted exactly without pooling."""
