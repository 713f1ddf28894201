"""The tables, figures and HTML page that present the results of `metrics`."""
