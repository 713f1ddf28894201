"""The engine: it reads a cohort, trains a model site by site, and evaluates it."""
