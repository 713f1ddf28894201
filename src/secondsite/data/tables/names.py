"""Column names that mean the same in every kind of site."""

PATIENT_NAMES = ("patient", "patient_id", "patientid", "subject", "subject_id", "person_id", "mrn")
