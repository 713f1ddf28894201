"""CalTwin, a recurrent model that forecasts a patient's measurements and risk.

The shapes in this package use these letters: T steps of B stays in a batch; V variables, of which
M are measurements and A are treatments; and H steps ahead from O origins, along P simulated paths.

A value has three forms. It is in its *units* in the data. It is *standard* once it is given in
spreads from its variable's centre, and *scaled* once its far tails are compressed too.
"""
