"""CalTwin: a GRU world model of a patient, with a risk head."""
