"""The transport between hospitals, which is Flower. It holds no learning code."""
