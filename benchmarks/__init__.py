"""Speed and accuracy beside other libraries. Run with `make bench` and `make accuracy`."""
