"""Classifiers of photographs, with their backbones, pruning, Grad-CAM and export to ONNX."""

from secondsite.errors import require_extra

require_extra("images", "timm", "torchvision")
