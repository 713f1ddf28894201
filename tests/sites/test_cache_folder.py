import pwd

import pytest

from secondsite import InputError
from secondsite.sites.cache import cache_folder


def test_an_account_with_no_home_is_told_which_variable_to_set(monkeypatch):
    for name in ("SECONDSITE_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(InputError, match="Set SECONDSITE_CACHE"):
        cache_folder()
