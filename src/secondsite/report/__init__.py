"""The tables, figures and HTML page that present the results of `evidence`, without torch."""
