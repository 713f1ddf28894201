"""Tables, stays, sites, splits and the simulator. No torch."""
