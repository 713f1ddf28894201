from secondsite.commands.demo import PATIENTS as PATIENTS  # MOVED
from secondsite.commands.demo import draw_clinics as draw_clinics  # MOVED
from secondsite.commands.demo import train_screener as train_screener  # MOVED
