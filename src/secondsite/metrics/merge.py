from secondsite.metrics.discrimination import auroc_and_auprc as auroc_and_auprc  # MOVED
