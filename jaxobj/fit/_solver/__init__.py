"""The loop behind `minimize`: its methods, its verdict and its derivative."""
