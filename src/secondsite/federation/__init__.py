"""The Flower app: transport around `workflows.consortium`, with no learning code."""

from secondsite.extras import require_extra

require_extra("federated", "flwr", "cryptography")
