"""What the regression and the trees share. Both read a fixed list of features at each row."""
