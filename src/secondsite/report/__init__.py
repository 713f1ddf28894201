"""Figures and the HTML page, from the results of `evidence`. No torch."""
