from secondsite.storage.writing import csv_bytes as csv_bytes  # MOVED
from secondsite.storage.writing import csv_chunks as csv_chunks  # MOVED
