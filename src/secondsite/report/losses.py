from secondsite.report.models import loss_supplement as loss_supplement  # MOVED
