from secondsite.report.saliency import centre_blob as centre_blob  # MOVED
from secondsite.report.saliency import share_on as share_on  # MOVED
