from secondsite.report.study import latex as latex  # MOVED
from secondsite.report.study import markdown as markdown  # MOVED
