"""Classifiers of photographs: backbones, features and their cache, pruning, Grad-CAM, ONNX."""

from secondsite.extras import require_extra

require_extra("images", "timm", "torchvision")
