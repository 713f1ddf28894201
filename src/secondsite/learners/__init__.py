"""Every kind of model, and the contract in `base.py` that they all keep."""
