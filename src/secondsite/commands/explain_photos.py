from secondsite.report.explanation import Explanation as Explanation  # MOVED
