from secondsite.sites.settings import read_toml as read_toml  # MOVED
from secondsite.sites.settings import validated as validated  # MOVED
