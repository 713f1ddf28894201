"""Work that takes many fits or scores: studies, cross-validation, pruning and validation."""
