from secondsite.metrics.stays import FALSE_ALARM as FALSE_ALARM  # MOVED
from secondsite.metrics.stays import LABEL_LEAD as LABEL_LEAD  # MOVED
from secondsite.metrics.stays import alarm_gains as alarm_gains  # MOVED
from secondsite.metrics.stays import youden_gains as youden_gains  # MOVED
